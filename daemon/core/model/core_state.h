#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "daemon/core/api/effects.h"
#include "daemon/core/api/idempotency_cache.h"
#include "daemon/core/api/settings.h"
#include "daemon/core/ledger/ledger.h"
#include "daemon/core/model/pending_changes.h"
#include "daemon/core/model/pool.h"
#include "daemon/core/model/spill_state.h"

// The data that the parts of the core share: devices, domains, processes, clients and their
// charges. Decisions never depend on the order of an unordered container or of addresses, so a
// sequence of events always replays the same way.
namespace mb::core {

struct Client;
struct PendingOpen;
struct SharedBuffer;
struct ClientDeviceState;
struct Waiter;

// A segment that was freed while a client had suspended reuse in its pool (a reuse hold). It enters
// the pool when the last hold ends.
struct Deferred {
  ClientDeviceState* client_device = nullptr;  // The client that freed it, and is still charged.
  IdleSegment segment;
};

// What one domain has on one device.
struct DomainDeviceState {
  Account account;
  Pool pool;
  std::vector<Deferred> deferred;
  bool allowed = true;  // The domain and all its ancestors may allocate on the device.
  bool bound = true;    // The domain's min and peak count here; see admission/job_binding.h.
  Bytes peak_bypass;    // The most that a job's processes were seen to use without being clients.
};

inline constexpr uint32_t kNoOwner = UINT32_MAX;  // No user has this id.

// A named node in the tree of domains, with its limits. A job is a temporary domain that lasts as
// long as its clients.
struct Domain {
  std::string name;
  DomainId id{};
  uint64_t generation = 0;
  Domain* parent = nullptr;
  std::map<DomainId, Domain*> children;
  bool job = false;
  uint32_t owner = 0;              // The user who made the job, or kNoOwner through a listener.
  std::string maker;               // That user's name, for explanations.
  bool made_by_run = false;        // So explanations may name the flags of `membroker run`.
  bool inherits_priority = false;  // A job that was given none follows its parent's.
  bool frozen = false;
  bool no_spill = false;   // Only for a job, and for all in it.
  bool suspended = false;  // Likewise.
  bool retired = false;    // No longer configured. It lasts only as long as it is in use.
  DomainSettings settings;
  std::vector<DomainDeviceState> per_device;  // By device; never resized.
  Burster burster;
  size_t clients = 0;
  SizeSpec peak_to_bind;
  std::map<ChargeId, SharedBuffer*> buffers;  // The sealed ones that are charged to it.

  // The time that a job has spent with a request waiting: since when, and the total before that.
  // Its `burster` counts the waiting requests, even if the job declared no peak.
  Instant waiting_since{};
  Duration waited{};
  // Likewise the time in which some of a job's memory was spilled, and how often that began.
  Instant spilled_since{};
  Duration spilled_for{};
  uint64_t spills = 0;
  uint32_t spilled_clients = 0;  // Once for each device.
};

// What one client has on one device.
struct ClientDeviceState {
  Client* client = nullptr;
  DeviceIndex device = 0;
  bool present = false;  // The client has asked for memory on this device.
  size_t place = 0;      // In Device::clients, while present.
  Instant present_since{};
  Instant last_active{};
  Account account;
  // The sum of its reservations: memory that it gets from the driver itself.
  Bytes reserved;
  Bytes inherited;  // Its segments whose memory an earlier daemon made.
  // The sum of its lazy segments, which have no memory yet and are not charged.
  Bytes lazy;
  Bytes peak;  // The most that it has had in held and lazy bytes together.
  uint64_t segments = 0;
  Bytes unused;  // Idle in its caches and heaps, by its latest report. It is only shown to people.
  SpillState spill;
  Turn turn;
  Burster learned{.learned = true};
  bool grew_since_lending = true;
  Instant grew_at{};          // When it last got more than it had lent; see also OnWake.
  Instant reserved_since{};   // When it last began to have a reservation.
  bool has_outgrown = false;  // It has been refused more than would fit even if it were alone.
};

// Which daemon made a segment's memory. Only kOwn may enter a pool.
enum class MemoryOrigin : uint8_t {
  kOwn,
  kInherited,  // An earlier daemon. It lasts for as long as the client maps it.
  kReissuing,  // The client could not open that memory, and the driver is making new.
  kReissued,
};

// One line of the ledger: a segment, a lazy segment or a reservation of one client.
struct Charge {
  ChargeKind kind = ChargeKind::kSegment;
  DeviceIndex device = 0;
  Bytes size;
  Bytes requested;
  ChargeId memory{};
  RequestId request{};
  Bytes slack;  // The part of a reservation that its client has not allocated.
  Backing backing = Backing::kIpc;
  bool secondhand = false;  // An earlier daemon took it from a pool.
  MemoryOrigin origin = MemoryOrigin::kOwn;
  Instant since{};
};

// Whether the segment's memory came straight from the driver. One from a pool has a new id over old
// memory, with data that was never meant for others.
inline bool IsFresh(ChargeId id, const Charge& segment) {
  return segment.memory == id && !segment.secondhand;
}

// Whether this daemon owns the segment's memory, and so can export it.
inline bool HasMemoryHere(const Charge& segment) {
  return segment.origin == MemoryOrigin::kOwn || segment.origin == MemoryOrigin::kReissued;
}

// The charges that one request made. Their ids are consecutive.
struct GrantRecord {
  ChargeId first{};
  uint32_t count = 0;
  uint32_t live = 0;
};

// One client's use of a shared buffer: its claim on the name while it fills the buffer, or its hold
// on a sealed one.
struct Use {
  SharedBuffer* buffer = nullptr;
  RequestId request{};
};

// A process that has at least one client.
struct Process {
  Peer peer;
  uint64_t image = 0;
  bool connected = true;
  std::set<DeviceIndex> devices;  // Where it has asked for memory, and so has a context.
  std::map<ClientId, Client*> clients;
  std::unordered_map<RequestId, ClientId> attaches;
};

// One process's attachment to one domain.
struct Client {
  ClientId id{};
  Process* process = nullptr;
  // Who the client attached as, if its process has since attached again as another user or through
  // another socket.
  std::shared_ptr<const Peer> earlier_peer;
  Domain* domain = nullptr;
  RequestId attach_request{};
  bool made_job = false;  // Its Attach made `domain`.
  // When it first lacked room for more than its working set, which the driver would have refused.
  Instant ran_out = kNever;
  bool offers_spill = false;
  bool suspended = false;                     // By itself; see also IsSuspended().
  bool ended = false;                         // It has detached, but still has charges or uses.
  std::vector<ClientDeviceState> per_device;  // By device; never resized.
  Burster burster;
  std::map<ChargeId, Charge> charges;
  // Its charges on CoreState::absent_devices, kept for when those return.
  std::map<ChargeId, ChargeRecord> absent_charges;
  std::map<ReuseHoldId, DeviceIndex> holds;
  std::vector<Waiter*> waiters;  // Its requests that have no answer yet.
  std::unordered_map<RequestId, GrantRecord> grants;
  IdempotencyCache receipts;
  std::map<SharedUseId, Use> uses;
  std::unordered_map<RequestId, SharedUseId> opens;  // The request behind each use.
  std::vector<PendingOpen*> pending_opens;
};

// One GPU, or the host memory that stands in for one.
struct Device {
  DeviceSpec spec;
  DeviceAccount account;
  std::vector<ClientDeviceState*> clients;
  std::vector<ClientDeviceState*> spillers;  // The clients that have a SpillState here.
  uint64_t spill_steps = 0;                  // Rises whenever a spill or a restore gets further.
  // These two spare most requests a walk over the spillers.
  Bytes most_host;           // The sum of their MostHostOf().
  Instant switches_until{};  // From then on, none of them IsSwitchingIn().
  Bytes unmanaged;
  std::vector<ProcessUse> unmanaged_by_process;
  // Memory that is charged, but that an earlier daemon made. A sample cannot tell it from memory
  // outside the broker.
  Bytes inherited;
  Bytes quarantined;          // Memory that the driver failed to free. Charged to `account` itself.
  std::string unhealthy;      // Why it grants nothing; empty while it does.
  bool hangs = false;         // The cause is a driver call that has not returned, so requests wait.
  uint64_t driver_frees = 0;  // Counts the times that memory went back to the driver.
  std::map<ChargeId, SharedBuffer*> buffers;       // The sealed ones.
  std::map<uint64_t, SharedBuffer*> idle_buffers;  // Those without a use, longest idle first.
};

// The root of the shared data, with the clock and the effects.
struct CoreState {
  CoreState(Settings initial, const Clock& time, Effects& out);

  uint64_t NextId() { return next_id++; }
  // Answers a call. A success is kept in `answers` until the end of the event, when the journal has
  // it.
  void Reply(CallId call, Answer answer);
  void KeepReceipt(Client& client, RequestId id, const Receipt& receipt);

  Settings settings;  // Reconfigure changes the budgets, `timing`, `per_user` and `spill`.
  const Clock& clock;
  Effects& effects;
  Instant now;  // Read once for each event.
  uint64_t next_id;
  Ledger ledger;
  std::vector<Device> devices;    // Never resized.
  std::vector<Domain*> allotted;  // The domains that have an allotment.
  std::vector<Domain*> listing;   // The domains that list users or groups. Jobs are left out.

  PendingChanges changes;
  std::vector<std::pair<CallId, Answer>> answers;
  // OK, or Unavailable while the journal has no room. Requests that would add to the state then
  // fail with it.
  absl::Status journal_problem;
  // The UUIDs that restored records name and this daemon lacks. Their indexes follow `devices`.
  std::vector<std::string> absent_devices;
  // After a restart, no request is refused for its deadline before this time, because the clients
  // that could give memory back are still reconnecting.
  Instant reconnect_deadline{};
};

// Sets the origin of a segment, and keeps the sums of inherited bytes in step.
void SetOrigin(CoreState& state, ClientDeviceState& client_device, Charge& segment,
               MemoryOrigin origin);

inline DomainDeviceState& DomainStateOf(const ClientDeviceState& client_device) {
  return client_device.client->domain->per_device[client_device.device];
}
inline int32_t PriorityOf(const ClientDeviceState& client_device) {
  return client_device.client->domain->settings.priority;
}

// What the client has allocated, on the device or spilled.
inline Bytes SizeOf(const ClientDeviceState& client_device) {
  const Account& account = client_device.account;
  return account.held() - account.slack() + account.spilled();
}

inline const Peer& PeerOf(const Client& client) {
  return client.earlier_peer ? *client.earlier_peer : client.process->peer;
}

// Whether the domain called `name` is `ancestor` or below it.
inline bool IsInDomain(const std::string& name, const std::string& ancestor) {
  return name.starts_with(ancestor) &&
         (name.size() == ancestor.size() || name[ancestor.size()] == '/');
}

}  // namespace mb::core
