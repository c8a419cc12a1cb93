#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/server/allotment.h"

namespace mb::server {

inline constexpr size_t kMaxRequestBytes = size_t{4} << 20;

// Counts the calls of one HTTP/2 connection, and their bytes, against an allotment, and refuses
// those that do not fit. gRPC cannot: its limits know no users, and it checks a request's size only
// once it has all of it in memory. This reads no more than each frame's header.
// Threads: the loop's.
class CallMeter {
 public:
  // Takes the leases of calls that the client gave up, which gRPC may keep for a little longer.
  using Linger = std::function<void(std::vector<Lease>)>;

  CallMeter(std::shared_ptr<Allotment> allotment, Linger linger);

  // Each appends to the buffers below. False means that the client is beyond repair.
  bool FromClient(std::string_view bytes);
  void FromServer(std::string_view bytes);
  void OnClosed();

  // The caller erases what it has sent on.
  std::string& to_server() { return inward_.out; }
  std::string& to_client() { return outward_.out; }

 private:
  struct Frame {
    uint32_t length = 0;
    uint8_t type = 0;
    uint8_t flags = 0;
    uint32_t stream = 0;
  };

  // One way of the connection, into which frames can be put between the others.
  struct Flow {
    // Calls `on_frame` before it passes that frame on.
    void Pass(std::string_view bytes, const std::function<void(const Frame&)>& on_frame);
    void Insert(const std::string& frames);

    std::string out;
    std::string header;    // As much of the next frame's as has come.
    size_t remaining = 0;  // Of the present frame.
    bool closed = true;  // Before the first frame and within a block of headers, nothing may go in.
    std::string waiting;
  };

  struct OpenCall {
    std::vector<Lease> leases;
    uint64_t leased = 0;  // Bytes.
    uint64_t bytes = 0;
  };

  void OnClientFrame(const Frame& frame);
  absl::Status Count(OpenCall& call, const Frame& frame);
  void Refuse(uint32_t stream, const absl::Status& why);

  const std::shared_ptr<Allotment> allotment_;
  const Linger linger_;
  Flow inward_;
  Flow outward_;
  std::map<uint32_t, OpenCall> calls_;
  uint32_t last_stream_ = 0;
  uint64_t block_bytes_ = 0;  // Of the client's latest block of headers.
};

}  // namespace mb::server
