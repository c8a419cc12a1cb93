#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/base/size_spec.h"
#include "common/events/event.h"

// What the core is configured with: its devices, timers and fixed limits, and a domain's settings.
namespace mb::core {

// A request past one of these limits is refused as OutOfRange or InvalidArgument.
inline constexpr size_t kMaxDomainDepth = 8;
inline constexpr size_t kMaxDomains = 65536;  // Jobs included.
inline constexpr size_t kMaxClients = 65536;
inline constexpr size_t kMaxSegmentsPerRequest = 4096;
inline constexpr size_t kMaxChargesPerClient = size_t{1} << 20;  // Lazy segments included.
inline constexpr size_t kMaxWaitersPerClient = 1024;
inline constexpr size_t kMaxHoldsPerClient = 4096;
inline constexpr size_t kMaxSharedBuffers = 16384;  // Claimed and removed ones included.
inline constexpr size_t kMaxUsesPerClient = 65536;
inline constexpr Bytes kMaxMetadataInAll = MiB(256);

struct DeviceSpec {
  std::string uuid;
  Bytes total;
  Bytes budget;
  // What a process's context takes outside the broker: 640 MiB on a GPU, nothing on the host.
  Bytes context;
  // The device answers Effects::Sample. Without that, it has no unmanaged memory.
  bool sampled = false;
  bool always_descriptors = false;  // Memory is shared by descriptor even with the ipc backing.
  Bytes driver_margin;              // Free memory that is never granted.
};

// Every timer that the core's decisions depend on. Each field has one meaning.
struct Timing {
  // Admission.
  // How long a request waits for something that may be about to happen anyway: for a burst to end
  // before anyone is spilled, and for luck before it holds later requests back. It is also the
  // shortest turn, and the longest gap between the requests of a process that is growing.
  Duration patience = std::chrono::seconds(1);
  // The most that a request waits for a burst (growth towards a peak) that has stopped moving. A
  // rest that is no longer than this is a pause in a process's work.
  Duration stall = std::chrono::seconds(10);
  // A burst counts as climbing for this long after it grew.
  Duration climb = std::chrono::milliseconds(50);
  // What a process has lent from its caches is anyone's once it has been idle for this long.
  Duration idle = std::chrono::minutes(10);
  // How long a deadlock must last before it is broken.
  Duration deadlock = std::chrono::seconds(1);
  // The delay from a change to the search for deadlocks. Changes within it share one search.
  Duration deadlock_check = std::chrono::milliseconds(100);
  // A request that the driver refused is tried again after this long, if nothing was freed sooner.
  Duration driver_retry = std::chrono::seconds(1);

  // Reclaim.
  // How long reclaim may run for a request that will not queue.
  Duration reclaim = std::chrono::seconds(1);
  // If a client has not answered a request to give memory back after this long, the next client is
  // asked.
  Duration answer = std::chrono::milliseconds(250);
  // For this long after a client was asked, a late answer is still worth delaying a refusal for.
  Duration late_answer = std::chrono::seconds(1);
  // A pressure callback that gave too little may be run again for a new waiter after this long.
  Duration callback_repeat = std::chrono::seconds(1);

  // Spilling.
  // How long a client that is asked to spill may wait for its work on the device to end.
  Duration spill_drain = std::chrono::milliseconds(500);
  // The same when it is busy, and its turn is over or it is being suspended.
  Duration busy_drain = std::chrono::seconds(5);
  // Beyond that, a client that has sent no update for this long is passed over.
  Duration spill_answer = std::chrono::seconds(2);
  // A client is not asked to spill for this long after a grant, or after an answer that brought too
  // little. The pause doubles with each such answer in a row.
  Duration spill_retry = std::chrono::milliseconds(100);
  // A suspension fails if a process still answers that it is busy after this long.
  Duration suspend = std::chrono::seconds(20);

  // Reports.
  // An explanation lists the pressure callbacks that were asked up to this long before the request.
  Duration callback_history = std::chrono::seconds(2);
  // A failure is recorded without an action if the client's failure callback has not reported one
  // after this long.
  Duration failure_report = std::chrono::seconds(1);
  // How often the daemon samples a device's unmanaged memory without being asked.
  Duration sample_interval = std::chrono::seconds(1);

  // Restarts and the journal.
  // After a restart, requests wait at least this long, so that the clients which could give memory
  // back have time to reconnect.
  Duration reconnect = std::chrono::seconds(1);
  // After a restart, the users of a shared buffer have this long to hand its descriptor back.
  Duration hand_back = std::chrono::seconds(5);
  // How often a journal that has no room is written again.
  Duration journal_retry = std::chrono::milliseconds(250);

  // Every timer multiplied by `factor`, which must be above zero, for running on a slow machine.
  // A product that is too large becomes Duration::max().
  Timing Scaled(double factor) const;
};

// The numbers equal those of the wire API.
enum class PoolPolicy : uint32_t { kBestFit = 1, kFirstFit, kDirect };

struct DomainSettings {
  SizeSpec min;
  SizeSpec max = SizeSpec::Unlimited();
  int32_t priority = 0;
  DomainKind kind = DomainKind::kQuery;
  // Where it may allocate. Every device, if this and `absent_devices` are both empty.
  std::vector<DeviceIndex> devices;
  // Who may join it and its children, besides operators. See `restricted` for two empty lists.
  std::vector<std::string> users;
  std::vector<std::string> groups;

  PoolPolicy pool = PoolPolicy::kBestFit;
  SizeSpec max_cached_bytes{MiB(512)};
  uint64_t max_cached_buffers = 128;
  uint64_t max_size_buckets = 64;
  SizeSpec reclaim_at = SizeSpec::Unlimited();

  // The devices that it is pinned to and that the daemon does not serve: UUIDs, or indexes as text.
  std::vector<std::string> absent_devices;
  // Who may join if `users` and `groups` are both empty: nobody if this is set, else anyone.
  bool restricted = false;
  SizeSpec allotment;  // Zero for none; see model/allotments.h.
  // Those in `users` and `groups` join it when they name no domain.
  bool as_default = false;
};

// The settings to change; the others stay as they are, or take their defaults in a new domain.
struct DomainChange {
  std::optional<SizeSpec> min;
  std::optional<SizeSpec> max;
  std::optional<int32_t> priority;
  std::optional<DomainKind> kind;
  std::optional<std::vector<DeviceIndex>> devices;
  std::optional<std::vector<std::string>> users;
  std::optional<std::vector<std::string>> groups;

  std::optional<PoolPolicy> pool;
  std::optional<SizeSpec> max_cached_bytes;
  std::optional<uint64_t> max_cached_buffers;
  std::optional<uint64_t> max_size_buckets;
  std::optional<SizeSpec> reclaim_at;

  std::vector<std::string> absent_devices;  // Applies together with `devices`.
  std::optional<bool> restricted;
  std::optional<SizeSpec> allotment;
  std::optional<bool> as_default;
};

// Gives each user a domain of their own, `users/NAME`, as their default. `max` is its cap.
struct PerUser {
  SizeSpec max = SizeSpec::Unlimited();
  // What the jobs of a user who is not an operator may ask for: guarantees in all, and priority.
  // Without `max_priority`, a job's priority is at most its parent's.
  SizeSpec max_guarantee = SizeSpec::Unlimited();
  std::optional<int32_t> max_priority;
};

struct SpillSettings {
  bool enabled = true;
  // The most host memory that the copies of all clients may take.
  Bytes host_budget = Bytes::Unlimited();
  // A turn lasts this many times as long as the switch that began it.
  double turn_factor = 20;
};

struct Settings {
  std::vector<DeviceSpec> devices;
  Timing timing;
  std::optional<PerUser> per_user;
  SpillSettings spill;
  // Ids count up from here, or from the journal's last. The daemon passes the wall time in
  // microseconds, so that none repeats even if the journal is lost.
  uint64_t first_id = 1;
  // Makes the Broker run CheckInvariants() after events, and abort the process on a mismatch. A
  // small state is checked after every event and a large one less often, so that the cost for each
  // event stays about the same.
  bool check_invariants = false;
  // Makes every event pass over the wait queues, so that tests can show that it decides nothing
  // differently from skipping a pass; see QueueMargins.
  bool always_pass = false;
};

}  // namespace mb::core
