#pragma once

#include <array>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "daemon/core/changes.h"
#include "daemon/core/effects.h"
#include "daemon/core/ledger.h"
#include "daemon/core/pool.h"
#include "daemon/core/receipts.h"
#include "daemon/core/settings.h"

// The data that the parts of the core share. Decisions never depend on the order of an unordered
// container or of addresses, so a sequence of events always replays the same way.
namespace mb::core {

struct Client;
struct NameWait;
struct SharedBuffer;
struct Stake;
struct Waiter;

struct Deferred {
  Stake* stake = nullptr;  // Still charged for it.
  IdleSegment segment;
};

// A domain on one device.
struct Share {
  Account account;
  Pool pool;
  std::vector<Deferred> deferred;
  bool allowed = true;  // It and all its ancestors may allocate on the device.
  bool bound = true;    // Its min and peak count here; see binding.h.
};

inline constexpr uint32_t kNoOwner = UINT32_MAX;  // No user has this id.

struct Domain {
  std::string name;
  DomainId id{};
  uint64_t generation = 0;
  Domain* parent = nullptr;
  std::map<DomainId, Domain*> children;
  bool job = false;
  uint32_t owner = 0;              // The user who made the job, or kNoOwner through a listener.
  bool inherits_priority = false;  // A job that was given none follows its parent's.
  bool frozen = false;
  bool retired = false;  // Left out of the latest Plan; it lasts as long as it is in use.
  DomainSettings settings;
  std::vector<Share> shares;  // By device; never resized.
  Burster burster;
  size_t clients = 0;
  SizeSpec peak_to_bind;
  std::map<ChargeId, SharedBuffer*> buffers;  // The sealed ones that are charged to it.

  // The time for which a job has had waiters. `burster` counts them, even without a peak.
  Instant waiting_since{};
  Duration waited{};
};

// What a client was asked to give back on one device, for one PressureKind.
struct Debt {
  enum class State {
    kAskable,
    kAsked,
    kOverdue,  // Passed over, and not asked again until it answers.
    kSpent,    // It answered short.
  };

  State state = State::kAskable;
  AskId ask{};
  Instant asked_at{};
  Bytes owed;
  Bytes given;
};

// A client on one device.
struct Stake {
  Client* client = nullptr;
  DeviceIndex device = 0;
  bool present = false;  // It has asked for memory here.
  size_t place = 0;      // In Device::stakes, while present.
  Instant last_active{};
  Account account;
  Bytes reserved;
  Bytes reserved_high;  // Since the device's latest sample.
  Bytes inherited;      // Its segments whose memory an earlier daemon made.
  Bytes lazy;
  Bytes peak;  // Of held and lazy bytes together.
  uint64_t segments = 0;
  std::array<Debt, 2> debts;
  bool pressed = false;  // It must hear Relief when the shortage ends.
};

// Which daemon made a segment's memory. Only kOwn may enter a pool.
enum class Origin : uint8_t {
  kOwn,
  kInherited,  // An earlier one. The memory lasts for as long as the client maps it.
  kReissuing,  // The client could not open that, and the driver is making new memory.
  kReissued,
};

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
  Origin origin = Origin::kOwn;
};

// One from a pool has a new id over old memory, with data that was never meant for others.
inline bool IsFresh(ChargeId id, const Charge& segment) {
  return segment.memory == id && !segment.secondhand;
}

inline bool HasMemoryHere(const Charge& segment) {
  return segment.origin == Origin::kOwn || segment.origin == Origin::kReissued;
}

// The charges that one request made. Their ids are consecutive.
struct GrantRecord {
  ChargeId first{};
  uint32_t count = 0;
  uint32_t live = 0;
};

// A claim on a shared buffer's name, or a hold on the buffer.
struct Use {
  SharedBuffer* buffer = nullptr;
  RequestId request{};
};

struct Process {
  Peer peer;
  uint64_t image = 0;
  bool connected = true;
  std::set<DeviceIndex> devices;  // Where it has asked for memory, and so has a context.
  std::map<ClientId, Client*> clients;
  std::unordered_map<RequestId, ClientId> attaches;
};

struct Client {
  ClientId id{};
  Process* process = nullptr;
  // Who it attached as, once its process has attached again as another user or by another socket.
  std::shared_ptr<const Peer> earlier_peer;
  Domain* domain = nullptr;
  RequestId attach_request{};
  bool ended = false;  // By Detach, with charges or uses left.
  Offer offer;
  std::vector<Stake> stakes;  // By device; never resized.
  Burster burster;
  std::map<ChargeId, Charge> charges;
  std::map<ChargeId, ChargeRecord> stranded;  // Its charges on World::absent_devices.
  std::map<HoldId, DeviceIndex> holds;
  std::vector<Waiter*> waiters;  // Its requests that have no answer yet.
  std::unordered_map<RequestId, GrantRecord> grants;
  Receipts receipts;
  std::map<UseId, Use> uses;
  std::unordered_map<RequestId, UseId> opens;  // The request behind each use.
  std::vector<NameWait*> name_waits;
};

struct Device {
  DeviceSpec spec;
  DeviceAccount account;
  std::vector<Stake*> stakes;
  Bytes unmanaged;
  std::vector<ProcessUse> unmanaged_by_process;
  // Charged, but an earlier daemon's memory, which a sample cannot tell from a stranger's.
  Bytes inherited;
  Bytes inherited_high;   // Since the latest sample.
  Bytes quarantined;      // Charged to `account` itself.
  std::string unhealthy;  // Why it grants nothing; empty while it does.
  bool hangs = false;     // The cause is a driver call that has not returned, so requests wait.
  uint64_t returns = 0;   // Counts the times that memory went back to the driver.
  std::map<ChargeId, SharedBuffer*> buffers;       // The sealed ones.
  std::map<uint64_t, SharedBuffer*> idle_buffers;  // Those without a use, longest idle first.
};

struct World {
  World(Settings initial, const Clock& time, Effects& out);

  uint64_t NextId() { return next_id++; }
  // A success waits for the end of the event, when the journal has it.
  void Reply(CallId call, Answer answer);
  void KeepReceipt(Client& client, RequestId id, const Receipt& receipt);

  Settings settings;  // A Plan changes the budgets, `timing` and `per_user`.
  const Clock& clock;
  Effects& effects;
  Instant now;  // Read once for each event.
  uint64_t next_id;
  Ledger ledger;
  std::vector<Device> devices;  // Never resized.

  Changes changes;
  std::vector<std::pair<CallId, Answer>> answers;
  // Unavailable while the journal has no room. It is then the answer to whatever adds to the state.
  absl::Status journal_problem;
  // The UUIDs that restored records name and this daemon lacks. Their indexes follow `devices`.
  std::vector<std::string> absent_devices;
  // Until then clients are coming back after a restart, and cannot all be asked for memory yet.
  Instant settled_at{};
};

// Keeps the sums of inherited bytes in step.
void SetOrigin(World& world, Stake& stake, Charge& segment, Origin origin);

inline Share& ShareOf(const Stake& stake) { return stake.client->domain->shares[stake.device]; }
inline const Peer& PeerOf(const Client& client) {
  return client.earlier_peer ? *client.earlier_peer : client.process->peer;
}

// Whether the domain called `name` is `ancestor` or below it.
inline bool IsInDomain(const std::string& name, const std::string& ancestor) {
  return name.starts_with(ancestor) &&
         (name.size() == ancestor.size() || name[ancestor.size()] == '/');
}

}  // namespace mb::core
