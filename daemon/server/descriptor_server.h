#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/base/ids.h"
#include "daemon/device/device.h"
#include "daemon/server/acceptor.h"
#include "daemon/server/direct_call.h"
#include "daemon/server/doorman.h"

namespace mb::server {

// Serves the descriptor socket, where a client trades tickets for its segments' descriptors and
// makes direct calls. It answers each connection in order, never waits for a peer, and hangs up on
// one that sends anything else.
// Ownership: borrows its constructor's arguments, and must live for as long as the loop runs.
// Threads: the loop's.
class DescriptorServer {
 public:
  // Takes the descriptor behind a ticket, at once or later. NotFound if the process has none.
  using Found = std::function<void(absl::StatusOr<device::Descriptor>)>;
  using Lookup = std::function<void(core::ProcessId process, ChargeId ticket, const Found& found)>;
  // Gets the descriptor that came with a ticket, which is a shared buffer's being handed back.
  using Take = std::function<absl::Status(core::ProcessId process, ChargeId ticket, UniqueFd)>;

  DescriptorServer(EventLoop& loop, Doorman& doorman, const Routes& routes, Lookup lookup,
                   Take take);

  // As in Connections.
  absl::Status Start(UniqueFd listener, const Door& door = {}) {
    return acceptor_.Start(std::move(listener), door);
  }
  void Stop() { acceptor_.Stop(); }
  void Shut(const Door& door);

 private:
  struct Answer {
    std::string packet;
    device::Descriptor descriptor;
  };
  using Fill = std::function<void(Answer)>;

  struct Peer {
    core::ProcessId process{};
    std::unique_ptr<EventLoop::Watch> watch;
    uint32_t awaited = 0;                       // The watch's epoll events.
    std::deque<std::optional<Answer>> answers;  // Those not sent yet; absent until it is ready.
    std::weak_ptr<DirectCall> call;             // The latest, while a service keeps it.
    uint64_t door = 0;
    bool small_buffer = false;
    Lease place;
    absl::Status refusal;  // The answer to everything, if it is past a limit.
  };

  void Admit(UniqueFd socket, const Door& door);
  // Returns whether to keep the connection.
  bool Serve(const std::shared_ptr<Peer>& peer);
  static bool Refuse(const absl::Status& why, std::string_view packet, const Fill& fill);
  void HangUp(int fd);
  // Keeps the next place among the peer's answers for the result.
  static Fill Promise(const std::shared_ptr<Peer>& peer);
  // Sends what is ready. Returns whether that was anything.
  static bool Flush(Peer& peer);

  EventLoop& loop_;
  Doorman& doorman_;
  const Routes& routes_;
  Lookup lookup_;
  Take take_;
  Acceptor acceptor_;
  std::unordered_map<int, std::shared_ptr<Peer>> peers_;
  std::vector<char> buffer_;
};

}  // namespace mb::server
