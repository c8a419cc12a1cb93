#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"
#include "daemon/server/listen_address.h"

namespace mb::server {

// Answers GET and HEAD on threads of its own, so a slow peer delays only other requests.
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

  // With the port that the system chose, if it was left to.
  const ListenAddress& address() const { return address_; }

  // Frees the port for another server, and takes it back. The address must have named the port.
  void ClosePort();
  absl::Status ReopenPort();

 private:
  struct Site;

  HttpServer(ListenAddress address, std::unique_ptr<Site> site);

  ListenAddress address_;
  std::unique_ptr<Site> site_;
  UniqueFd listener_;  // A copy of CivetWeb's descriptor.
};

}  // namespace mb::server
