#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "common/base/backing.h"
#include "common/base/clock.h"
#include "common/base/size_spec.h"
#include "common/events/event.h"

// What goes into the core and comes out of it. proto/membroker/v1/broker.proto documents the fields
// that have a counterpart there.
namespace mb::core {

// Minted by the server, above zero, and never reused.
enum class ProcessId : uint64_t {};  // One process, for its whole life; pids get reused.
enum class CallId : uint64_t {};     // One call that the core answers through Effects::Reply.

// One batch of driver calls, minted by the core.
enum class OrderId : uint64_t {};

// Who is calling, as the kernel tells.
struct Peer {
  ProcessId process{};
  uint32_t pid = 0;
  uint32_t uid = 0;
  std::string user;  // The uid as text if it has no name.
  std::vector<std::string> groups;
  std::string command;  // Already printable.
  bool admin = false;   // Root, the daemon's user or a member of its admin group.
  // The domain of the listener that it came through, which makes it no operator. Else empty.
  std::string bound;
  uint64_t started = 0;  // In clock ticks since the boot; zero if the kernel would not tell.
};

// A client, named by the process that claims to be it. A wrong pair is NotFound.
struct Caller {
  ProcessId process{};
  ClientId client{};
};

struct JobSpec {
  SizeSpec min;
  std::optional<SizeSpec> max;
  std::optional<SizeSpec> peak;
  std::optional<int32_t> priority;
  bool bind_on_use = false;
  std::string former_name;  // The job gets it again, if it can.
};

struct AttachRequest {
  std::string domain;
  std::optional<JobSpec> job;
  std::optional<SizeSpec> peak;
  std::vector<DeviceIndex> devices;
  uint64_t image = 0;
  RequestId id{};
};

struct Attachment {
  ClientId client{};
  std::string domain;
  DomainId domain_id{};
  uint64_t generation = 0;
  DomainKind kind = DomainKind::kQuery;
};

enum class ChargeKind : uint32_t { kSegment, kLazySegment, kReservation };

// Allocate, Reserve and Bind.
struct ChargeRequest {
  RequestId id{};
  ChargeKind kind = ChargeKind::kSegment;
  DeviceIndex device = 0;
  Bytes size;
  Bytes preferred;
  uint32_t count = 1;
  // The lazy segment to resolve (kSegment) or the reservation to grow (kReservation), if any.
  ChargeId target{};
  Duration wait{};
  bool has_callback = false;
  uint32_t callback_attempt = 1;
  uint32_t trim_retry_count = 0;
  // For kReservation. The size of a request that is `empty` or `bind_only` is zero.
  std::optional<Bytes> slack;
  bool empty = false;
  bool bind_only = false;
  // For kSegment.
  Backing backing = Backing::kIpc;
  bool only_if_room = false;  // Otherwise the answer is a Grant of nothing.
  // If any, `count` says how many of them are needed, and `size` is only what a failure reports.
  std::vector<Bytes> chunks;
  bool to_share = false;  // It must not come from a pool.
  // For kReservation: the driver has just refused the client this memory.
  bool driver_refused = false;
  // Set by the core if it has taken the wait away. It is then the answer in place of a refusal.
  absl::Status cannot_wait;
};

struct FreeRequest {
  RequestId id{};
  std::vector<ChargeId> charges;
  bool unmapped = false;
  RequestId undo{};
};

struct FailureReport {
  RequestId id{};
  std::variant<FailureId, FailureInfo> subject;
  std::optional<FailureAction> action;
  std::optional<uint64_t> callback_generation;
};

// A segment from the pool has a new `id` over old `memory`.
struct GrantedCharge {
  ChargeId id{};
  Bytes size;
  ChargeId memory{};  // The key of Effects::Create; zero if the charge has no backing.
};

// Memory for the driver to allocate.
struct NewSegment {
  ChargeId key{};
  Bytes size;
};

struct Grant {
  DeviceIndex device = 0;
  std::vector<GrantedCharge> charges;
  Bytes added;  // To a reservation, by this request.
};

struct Refusal {
  FailureInfo failure;
  std::string message;
  FailureId id{};
};

// Free and TrimPool, once the driver has taken back what they released.
struct Released {
  Bytes bytes;
};

struct Sealed;

struct Opened {
  UseId use{};
  std::shared_ptr<const Sealed> sealed;  // Null if the caller has claimed the name.
  bool repeated = false;                 // An earlier call had this answer.
};

// The status is never OK.
using Answer = std::variant<Grant, Refusal, Released, absl::Status, Opened>;

// The numbers equal those of the wire API.
enum class PressureKind : uint32_t { kIdle = 1, kCallback };

struct Pressure {
  AskId ask{};
  DeviceIndex device = 0;
  Bytes bytes;
  PressureKind kind = PressureKind::kIdle;
};

struct Relief {
  DeviceIndex device = 0;
};

using Notice = std::variant<Pressure, Relief>;

// The kinds of Pressure that a client answers.
struct Offer {
  bool idle = false;
  bool callback = false;
};

struct ProcessUse {
  uint32_t pid = 0;
  Bytes bytes;
};

// A reading of the memory that is in use on a device, apart from the daemon's segments.
struct DeviceSample {
  Bytes used;
  // As much of it as the driver attributes to processes. Empty if it will not tell, or if its pids
  // are those of another namespace.
  std::vector<ProcessUse> processes;
};

// A process, a domain with its children, or anyone.
using Subject = std::variant<std::monostate, uint32_t, std::string>;

}  // namespace mb::core
