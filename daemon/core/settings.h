#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/base/size_spec.h"
#include "common/events/event.h"

namespace mb::core {

// Stated limits. A request past one is refused as OutOfRange or InvalidArgument.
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
  bool always_descriptors = false;  // Also for the ipc backing.
};

struct Timing {
  // A request held back for safety is granted once those it waits for have been still this long.
  Duration stall = std::chrono::seconds(10);
  // How long later requests may pass a waiter.
  Duration passing = std::chrono::seconds(1);
  // A burst counts as climbing for this long after it grew.
  Duration climb = std::chrono::milliseconds(50);
  // How long a deadlock must last before it is broken.
  Duration deadlock = std::chrono::seconds(1);
  // How long reclaim may run for a request that will not queue.
  Duration reclaim = std::chrono::seconds(1);
  // A client that has not answered an ask by then is passed over.
  Duration answer = std::chrono::milliseconds(250);
  // A failure is recorded without an action if its callback has not reported by then.
  Duration callback = std::chrono::seconds(1);
  // After a restart, the users of a shared buffer have this long to hand its descriptor back.
  Duration hand_back = std::chrono::seconds(5);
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
  // Decides what it means that `users` and `groups` are both empty: nobody if set, else anyone.
  bool restricted = false;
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
};

// Makes `users/NAME` each user's default domain.
struct PerUser {
  SizeSpec max = SizeSpec::Unlimited();
  // What the jobs of a user who is not an operator may ask for: guarantees in all, and priority.
  // Without `max_priority`, a job's priority is at most its parent's.
  SizeSpec max_guarantee = SizeSpec::Unlimited();
  std::optional<int32_t> max_priority;
};

struct Settings {
  std::vector<DeviceSpec> devices;
  Timing timing;
  std::optional<PerUser> per_user;
  // Ids count up from here, or from the journal's last. The daemon passes the wall time in
  // microseconds, so that none repeats even if the journal is lost.
  uint64_t first_id = 1;
};

}  // namespace mb::core
