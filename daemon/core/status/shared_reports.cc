#include "daemon/core/status/shared_reports.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "daemon/core/model/access.h"
#include "daemon/core/status/inspector.h"

namespace mb::core {
namespace {

std::vector<SharedUser> UsersOf(const SharedBuffer& buffer, const Peer& reader) {
  std::vector<SharedUser> users;
  std::set<ProcessId> listed;
  for (const auto& [use, client] : buffer.uses) {
    const Peer& peer = PeerOf(*client);
    const std::string& domain = client->domain->name;
    if (!CheckWithinListener(domain, reader).ok() || !listed.insert(peer.process).second) continue;
    const bool own = MaySeeDetails(reader, peer.uid, domain);
    users.push_back({peer.pid, peer.user, own ? peer.command : "", domain});
  }
  return users;
}

// Null if the name is free, or its buffer is out of reach.
const Client* FillerOf(const SharedBufferTable& buffer_table, const PendingOpen& wait) {
  const SharedBuffer* buffer = buffer_table.Find(wait.request, PeerOf(*wait.client));
  return buffer == nullptr || buffer->sealed ? nullptr : buffer->uses.begin()->second;
}

size_t CountWaiters(const SharedBufferTable& buffer_table, const PendingOpens& waits,
                    const SharedBuffer& buffer) {
  size_t count = 0;
  for (const std::string& name : std::set{buffer.name, NameOnMainSocket(buffer)}) {
    for (const PendingOpen* wait : waits.For(name)) {
      if (buffer_table.Find(wait->request, PeerOf(*wait->client)) == &buffer) ++count;
    }
  }
  return count;
}

std::string Cause(const SharedBufferTable& buffer_table, const PendingOpen& wait) {
  const Client* filler = FillerOf(buffer_table, wait);
  if (filler == nullptr) {
    const Peer& peer = PeerOf(*wait.client);
    if (buffer_table.Find(wait.request, peer) != nullptr ||
        buffer_table.WasLost(wait.request, peer)) {
      return "the daemon has restarted, and cannot reach its memory";
    }
    return wait.request.owner ? "its owner has not made it public yet" : "nobody has made it yet";
  }
  return absl::StrFormat("pid %d in '%s' is filling it%s", PeerOf(*filler).pid,
                         filler->domain->name,
                         filler->waiters.empty() ? "" : ", and itself waits for memory");
}

}  // namespace

std::vector<SharedStatus> ListBuffers(const CoreState& state, const SharedBufferTable& buffer_table,
                                      const PendingOpens& waits, const Peer& reader) {
  const Instant now = state.clock.Now();
  std::vector<SharedStatus> list;
  for (const auto& [key, buffer] : buffer_table.all()) {
    const bool revoked = !buffer.named && !buffer.sealed;
    if (revoked || !CheckMayOpen(state, buffer, reader).ok()) continue;
    const std::string name = IsOwnedBy(buffer, reader) ? buffer.name : NameOnMainSocket(buffer);
    SharedStatus& status = list.emplace_back(SharedStatus{.name = name,
                                                          .sealed = buffer.sealed,
                                                          .domain = buffer.domain->name,
                                                          .home = HomeOf(buffer).name,
                                                          .owner = buffer.owner_name,
                                                          .users = UsersOf(buffer, reader)});
    if (buffer.owner_listener.empty()) status.owner_uid = buffer.owner;
    if (buffer.sealed) {
      status.state = CanOpen(buffer) ? SharedState::kSealed : SharedState::kLost;
      if (!buffer.named) status.state = SharedState::kRemoved;
    } else {
      status.waiters = CountWaiters(buffer_table, waits, buffer);
    }
    if (buffer.uses.empty()) status.idle = now - buffer.idle_since;
  }
  std::stable_sort(list.begin(), list.end(),
                   [](const SharedStatus& a, const SharedStatus& b) { return a.name < b.name; });
  return list;
}

std::string FormatWait(const SharedBufferTable& buffer_table, const PendingOpen& wait) {
  return absl::StrFormat("the shared buffer %s: %s", Quote(wait.request.name),
                         Cause(buffer_table, wait));
}

std::optional<Explanation> ExplainPendingOpen(const SharedBufferTable& buffer_table,
                                              const PendingOpens& waits, const Subject& subject,
                                              std::optional<uint32_t> uid, Instant now) {
  for (const auto& [place, wait] : waits.all()) {
    const Peer& peer = PeerOf(*wait.client);
    const std::string& domain = wait.client->domain->name;
    if (uid.value_or(peer.uid) != peer.uid || !Covers(subject, peer.pid, domain)) continue;
    const Client* filler = FillerOf(buffer_table, wait);
    return Explanation{
        .waiting = true,
        .pid = peer.pid,
        .uid = peer.uid,
        .domain = domain,
        .lines =
            {absl::StrFormat("pid %d in '%s' has waited %s for the shared buffer %s.", peer.pid,
                             domain, FormatDuration(now - wait.arrival), Quote(wait.request.name)),
             "Why: " + Cause(buffer_table, wait) + ".",
             filler == nullptr
                 ? "What would help: starting the program that makes it."
                 : "What would help: its seal or, if the filler is stuck, `membroker buffer rm`."},
        .for_memory = false};
  }
  return std::nullopt;
}

}  // namespace mb::core
