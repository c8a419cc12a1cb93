#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/reclaimer.h"
#include "daemon/core/waiter.h"

namespace mb::core {

struct Holder {
  uint32_t pid = 0;
  uint32_t uid = 0;
  std::string command;  // Only its start, without the program's folder.
  std::string domain;
  Bytes bytes;
};

struct HeldBuffer {
  std::string name;  // Empty if the requester may not open it.
  std::string domain;
  Bytes bytes;
  size_t uses = 0;
};

// Everything about one refusal or wait as it stood at that moment. It refers to no live object, so
// it outlasts the processes involved. Many are kept, so it holds only what an explanation shows.
struct Case {
  ClientId client{};
  Holder requester;  // `bytes` is the request, rounded as it is charged.
  FailureInfo failure;
  Instant at{};
  Duration waited{};
  bool waiting = false;
  bool safety = false;
  bool binds = false;  // The request is for a job's min.

  bool barred = false;         // The limit is a domain that may not use the device.
  std::string absent_devices;  // With `barred`: those that the domain is pinned to, as a list.
  Bytes budget;
  Bytes outer_cap;   // The tightest limit over a domain's max.
  Bytes guaranteed;  // Under the limit: others' guarantees if it never fits, else unused ones.
  Bytes unmanaged;
  Bytes contexts;  // Kept for the first processes of guaranteed domains.
  std::vector<ProcessUse> outsiders;
  std::string detail;  // The driver's own words.

  std::vector<Holder> holders;  // The largest under the limit.
  size_t other_holders = 0;
  std::vector<HeldBuffer> buffers;  // The largest shared ones under the limit.
  Bytes other_buffers;
  std::optional<Holder> blocker;
  std::vector<AskRecord> asks;  // The latest.
  size_t earlier_asks = 0;
  Bytes given_back;  // For all of those.
};

// The state behind `waiter.obstacle`.
Case Investigate(const World& world, const Reclaimer& reclaimer, const Waiter& waiter);

// For a client's own messages. Through a listener, whoever is beyond it loses their domain, and
// with that is not named.
Case AsSeenBy(const Peer& requester, Case about);

// A refusal by a member or scope, which the client reported.
Case ReportedCase(const World& world, const Client& client, FailureInfo failure);

// The latest refusal of each of the clients that were refused most recently.
class Casebook {
 public:
  static constexpr size_t kKept = 1024;

  void File(Case refusal);
  const std::map<uint64_t, Case>& cases() const { return cases_; }  // Oldest first.

 private:
  std::map<uint64_t, Case> cases_;
  std::map<ClientId, uint64_t> latest_;
  uint64_t filed_ = 0;
};

}  // namespace mb::core
