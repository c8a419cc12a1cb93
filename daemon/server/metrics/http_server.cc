#include "daemon/server/metrics/http_server.h"

#include <civetweb.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::server {
namespace {

// Each peer takes a thread, and one that stalls loses it after the timeout.
constexpr const char* kHttpThreads = "16";
constexpr const char* kHttpTimeoutMs = "3000";

// The ways to name `address` to CivetWeb, best first. "+" is every address of both families.
absl::StatusOr<std::vector<std::string>> PortOptions(const ListenAddress& address) {
  if (address.host.empty()) {
    if (mg_check_feature(MG_FEATURES_IPV6) == 0) return std::vector{absl::StrCat(address.port)};
    return std::vector{absl::StrCat("+", address.port), absl::StrCat(address.port)};
  }
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(address.host.c_str(), nullptr, &hints, &found)) {
    return absl::FailedPreconditionError(
        absl::StrCat(gai_strerror(error), "; give an address of this machine"));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  // `localhost` may have both kinds, and more peers try IPv4.
  const addrinfo* chosen = found;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr && mg_check_feature(MG_FEATURES_IPV6) == 0) {
    return absl::FailedPreconditionError(
        "this machine's libcivetweb was built without IPv6, so give an IPv4 address");
  }
  if (chosen == nullptr) chosen = found;
  std::array<char, NI_MAXHOST> number{};
  if (const int error = getnameinfo(chosen->ai_addr, chosen->ai_addrlen, number.data(),
                                    number.size(), nullptr, 0, NI_NUMERICHOST)) {
    return absl::FailedPreconditionError(gai_strerror(error));
  }
  return std::vector{ListenAddress{number.data(), address.port}.ToString()};
}

bool ListensOnPort(int socket, uint16_t port) {
  int listens = 0;
  socklen_t size = sizeof listens;
  if (getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) {
    return false;
  }
  sockaddr_in6 address{};  // An IPv4 address has its family and its port in the same places.
  size = sizeof address;
  return getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
         (address.sin6_family == AF_INET || address.sin6_family == AF_INET6) &&
         ntohs(address.sin6_port) == port;
}

// A copy of this process's socket that listens on `port`. CivetWeb does not give out its
// descriptor, and closes it only up to seconds after it is told to stop.
UniqueFd CopyListeningSocket(uint16_t port) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    int socket = -1;
    if (absl::SimpleAtoi(entry->path().filename().string(), &socket) &&
        ListensOnPort(socket, port)) {
      return UniqueFd(fcntl(socket, F_DUPFD_CLOEXEC, 0));
    }
  }
  return {};
}

}  // namespace

struct HttpServer::Context {
  static Context& Of(const mg_connection* connection) {
    return *static_cast<Context*>(mg_get_user_data(mg_get_context(connection)));
  }

  static int OnRequest(mg_connection* connection) {
    const mg_request_info& request = *mg_get_request_info(connection);
    const std::string_view method = request.request_method;
    const Response response =
        method == "GET" || method == "HEAD"
            ? Of(connection).handler(request.local_uri != nullptr ? request.local_uri : "")
            : Response{405, "only GET and HEAD are served\n"};
    const std::string head = absl::StrFormat(
        "HTTP/1.1 %d %s\r\nContent-Type: %s\r\nContent-Length: %d\r\nAllow: GET, HEAD\r\n"
        "Connection: close\r\n\r\n",
        response.status, mg_get_response_code_text(connection, response.status), response.type,
        response.body.size());
    mg_write(connection, head.data(), head.size());
    if (method != "HEAD") mg_write(connection, response.body.data(), response.body.size());
    return response.status;
  }

  // Only the first message is kept, which says why a start failed. Later ones are about peers, who
  // must not be able to fill the log.
  static int OnMessage(const mg_connection* connection, const char* message) {
    Context& shared = Of(connection);
    std::call_once(shared.first_message_once, [&] { shared.first_message = message; });
    return 1;
  }

  Handler handler;
  mg_context* context = nullptr;
  std::once_flag first_message_once;
  std::string first_message;
};

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const ListenAddress& address,
                                                              Handler handler) {
  [[maybe_unused]] static const unsigned initialised = mg_init_library(0);
  MB_ASSIGN_OR_RETURN(const std::vector<std::string> choices, PortOptions(address));
  auto shared = std::make_unique<Context>();
  shared->handler = std::move(handler);
  mg_callbacks callbacks{};
  callbacks.begin_request = Context::OnRequest;
  callbacks.log_message = Context::OnMessage;
  for (const std::string& ports : choices) {
    std::array<const char*, 7> options = {"listening_ports",    ports.c_str(),  //
                                          "num_threads",        kHttpThreads,   //
                                          "request_timeout_ms", kHttpTimeoutMs, nullptr};
    shared->context = mg_start(&callbacks, shared.get(), options.data());
    if (shared->context == nullptr) continue;
    mg_server_port bound{};
    mg_get_server_ports(shared->context, 1, &bound);
    return std::unique_ptr<HttpServer>(
        new HttpServer({address.host, static_cast<uint16_t>(bound.port)}, std::move(shared)));
  }
  return absl::FailedPreconditionError(shared->first_message +
                                       "; give a free port of this machine");
}

HttpServer::HttpServer(ListenAddress address, std::unique_ptr<Context> shared)
    : address_(std::move(address)),
      context_(std::move(shared)),
      listening_socket_(CopyListeningSocket(address_.port)) {}

void HttpServer::ClosePort() { shutdown(listening_socket_.get(), SHUT_RDWR); }

absl::Status HttpServer::ReopenPort() {
  if (listen(listening_socket_.get(), SOMAXCONN) == 0) return absl::OkStatus();
  return ErrnoError(errno, "cannot listen on " + address_.ToString() + " again");
}

HttpServer::~HttpServer() {
  ClosePort();
  // mg_stop waits for every request under way.
  std::thread([shared = std::move(context_)] { mg_stop(shared->context); }).detach();
}

}  // namespace mb::server
