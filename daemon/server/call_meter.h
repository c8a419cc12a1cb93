#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/server/allotment.h"
#include "daemon/server/inflation.h"

namespace mb::server {

inline constexpr size_t kMaxRequestBytes = size_t{4} << 20;

// Counts the calls of one HTTP/2 connection, and their bytes, against an allotment, and refuses
// those that do not fit. gRPC cannot: its limits know no users, and it checks a request's size only
// once it has all of it in memory. This reads each frame's header and the requests' data.
// Threads: the loop's.
class CallMeter {
 public:
  // Keeps leases for a little longer: those of calls that the client gave up, as gRPC may keep the
  // calls, and those of inflated bytes, which bounds the time that goes into inflating.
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
    // Calls `on_frame` before it passes that frame on. If that returns true, the frame is held back
    // until it is whole and `on_payload` has seen it.
    void Pass(std::string_view bytes, const std::function<bool(const Frame&)>& on_frame,
              const std::function<void(const Frame&, std::string_view)>& on_payload = nullptr);
    bool holding() const;
    // Passes the latest frame on, as far as it has come and then as it comes.
    void Release();
    void Insert(const std::string& frames);

    std::string out;
    Frame frame;           // The latest.
    std::string held;      // As much as has come of a header, or of a frame that is held back.
    size_t remaining = 0;  // Of a frame that is being passed on.
    bool closed = true;  // Before the first frame and within a block of headers, nothing may go in.
    std::string waiting;
  };

  struct OpenCall {
    std::vector<Lease> leases;
    uint64_t leased = 0;  // Bytes.
    uint64_t bytes = 0;
    Inflation inflation;
    uint64_t inflated = 0;  // Bytes.
  };

  void OnClientFrame(const Frame& frame);
  void OnClientData(const Frame& frame, std::string_view payload);
  absl::Status Count(OpenCall& call, const Frame& frame);
  absl::Status CountInflated(OpenCall& call, uint64_t bytes, std::vector<Lease>& leases);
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
