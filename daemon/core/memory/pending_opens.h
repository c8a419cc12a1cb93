#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "daemon/core/api/shared_messages.h"
#include "daemon/core/model/core_state.h"

// The table of calls that wait to open a shared buffer which is not ready yet.
namespace mb::core {

// An OpenShared call that waits for a shared buffer to be sealed, or for its own turn to fill it.
struct PendingOpen {
  CallId call{};
  Client* client = nullptr;
  OpenRequest request;
  Instant arrival{};
  Instant deadline{};
  uint64_t place = 0;  // Rises with the order of arrival.
};

// Owns the OpenShared calls that are waiting for another client to seal a buffer, and finds them by
// name, client, call and deadline.
class PendingOpens {
 public:
  void Add(PendingOpen wait);
  // Makes `call`, a retry, the one that gets the answer.
  void Redirect(PendingOpen& wait, CallId call);
  // Removes `wait`, and returns a copy of it.
  PendingOpen Take(PendingOpen& wait);

  // These give null if there is none.
  PendingOpen* Find(CallId call);
  static PendingOpen* Find(const Client& client, RequestId id);
  PendingOpen* FirstDueBy(Instant time);

  // The calls that wait for `name`, in the order of their arrival.
  std::vector<PendingOpen*> For(const std::string& name) const;
  const std::map<uint64_t, PendingOpen>& all() const { return waits_; }
  // Rises whenever a wait begins or ends.
  uint64_t version() const { return 2 * arrivals_ - waits_.size(); }
  Instant NextTick() const { return deadlines_.empty() ? kNever : deadlines_.begin()->first; }

 private:
  std::map<uint64_t, PendingOpen> waits_;
  std::map<std::pair<std::string, uint64_t>, PendingOpen*> names_;
  std::map<CallId, PendingOpen*> calls_;
  std::set<std::pair<Instant, uint64_t>> deadlines_;
  uint64_t arrivals_ = 0;
};

}  // namespace mb::core
