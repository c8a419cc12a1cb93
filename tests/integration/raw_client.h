#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "membroker/v1/admin.pb.h"
#include "membroker/v1/broker.pb.h"
#include "tests/support/test_daemon.h"

namespace mb::test {

namespace v1 = ::membroker::v1;

// A process of its own that speaks the wire API without the client library.
//
// Requests are written in protobuf's text format, and `client_id` and `backing` are filled in
// unless they are given.
// A method that returns a plain value throws if the daemon answers with an error.
// Threads: one at a time.
class RawClient {
 public:
  // A call that has been sent.
  enum class Call : uint64_t {};

  explicit RawClient(const TestDaemon& daemon, std::optional<uid_t> uid = std::nullopt);
  // Attaches at once.
  RawClient(const TestDaemon& daemon, const std::string& domain,
            std::optional<uid_t> uid = std::nullopt);
  // For a daemon that is no TestDaemon.
  explicit RawClient(const std::string& socket);

  Child& process() { return process_; }
  uint32_t pid() const { return process_.pid(); }
  uint64_t id() const { return id_; }

  // `method` is a bare name, such as "Allocate".
  Call Start(const std::string& method, const std::string& request = "");
  // `path` is gRPC's: "/grpc.health.v1.Health/Check".
  Call StartBytes(const std::string& path, const std::string& request);
  // The next message. A call that has ended well gives OutOfRange.
  absl::StatusOr<std::string> NextBytes(Call call);
  template <typename Response>
  absl::StatusOr<Response> Next(Call call) {
    const absl::StatusOr<std::string> bytes = NextBytes(call);
    if (!bytes.ok()) return bytes.status();
    Response response;
    if (!response.ParseFromString(*bytes)) throw std::runtime_error("a response does not parse");
    return response;
  }
  void Cancel(Call call) { Do("drop", static_cast<uint64_t>(call)); }

  // Whole unary calls: for the outcome, or for the response.
  absl::Status Try(const std::string& method, const std::string& request = "") {
    return NextBytes(Start(method, request)).status();
  }
  template <typename Response>
  Response Get(const std::string& method, const std::string& request = "") {
    return Next<Response>(Start(method, request)).value();
  }

  v1::AttachResponse Attach(const std::string& request);
  Call StartAllocate(Bytes size, const std::string& more = "");
  v1::AllocateResponse Allocate(Bytes size, const std::string& more = "");
  // The id of one segment, which must be granted.
  uint64_t Hold(Bytes size, const std::string& more = "");
  // The same, mapped and filled with `letter` unless that is zero. Host backend only.
  uint64_t HoldMapped(Bytes size, char letter = 0);
  absl::Status Free(uint64_t id, const std::string& more = "");

  v1::DeviceStatus Device(int index = 0);
  v1::DomainStatus Domain(const std::string& name);
  Bytes Held() { return Bytes(Device().held_bytes()); }
  // All that a ring has, on every device. `ring` is FAILURES or ACTIVITY.
  std::vector<v1::Event> Events(const std::string& ring);

  // One of raw_client_main.cc's other commands.
  std::string Do(const std::string& command, uint64_t number = 0, const std::string& more = "");

 private:
  Child process_;
  uint64_t id_ = 0;
  uint64_t last_call_ = 0;
};

// For Allocate's `more`: a wait that no test sits out.
inline constexpr const char* kLongWait = "attempt { wait_ms: 600000 }";

}  // namespace mb::test
