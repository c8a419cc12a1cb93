#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"
#include "daemon/server/config/listen_address.h"

namespace mb::server {

// A small HTTP server over CivetWeb, for the metrics. It answers GET and HEAD on threads of its
// own, so a slow peer delays only other HTTP requests.
// Ownership: destroying it closes the port at once, and never waits. The handler is destroyed a
// little later, so it must own whatever it uses.
class HttpServer {
 public:
  struct Response {
    int status = 200;
    std::string body;
    const char* type = "text/plain; charset=utf-8";
  };
  // Called on several threads at once.
  using Handler = std::function<Response(const std::string& path)>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const ListenAddress& address,
                                                           Handler handler);
  ~HttpServer();

  // Has the port that the system chose, if Start() was given port 0.
  const ListenAddress& address() const { return address_; }

  // ClosePort() frees the port for another server, and ReopenPort() takes it back. Start() must
  // have been given a port other than 0.
  void ClosePort();
  absl::Status ReopenPort();

 private:
  struct Context;

  HttpServer(ListenAddress address, std::unique_ptr<Context> shared);

  ListenAddress address_;
  std::unique_ptr<Context> context_;
  UniqueFd listening_socket_;  // A copy of CivetWeb's descriptor.
};

}  // namespace mb::server
