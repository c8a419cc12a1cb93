#pragma once

#include <array>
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

// The requests that go into the core, and the answers and notices that come out, as plain structs.
// proto/membroker/v1/broker.proto documents the fields that have a counterpart there.
namespace mb::core {

// The server chooses these ids. They are above zero, and never reused.
enum class ProcessId : uint64_t {};  // One process, for its whole life; pids get reused.
enum class CallId : uint64_t {};     // One call that the core answers through Effects::Reply.

// One batch of driver calls (Effects::Create). The core chooses these ids.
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
  // If the peer came through a listener (a domain's own socket for containers), that domain. Such a
  // peer is never an operator. Empty on the main socket.
  std::string listener_domain;
  uint64_t started = 0;  // In clock ticks since the boot; zero if the kernel would not tell.
};

// A client, and the process that claims to be it. A pair that does not match is NotFound.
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
  // The job's name under an earlier daemon, to be used again if it is free.
  std::string former_name;
  bool no_spill = false;
  std::string name;
  SizeSpec allotment;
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
  std::string why_no_spill;
};

enum class ChargeKind : uint32_t { kSegment, kLazySegment, kReservation };

// A request for memory. It stands for the wire API's Allocate, Reserve and Bind.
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
  // With `bind_only`: it binds nothing, and waits for room for a context, which the driver lacks.
  bool for_context = false;
  // With `for_context`: the driver has not been tried yet.
  bool before_context = false;
  // For kSegment.
  Backing backing = Backing::kIpc;
  bool only_if_room = false;  // If it cannot be granted at once, the answer is an empty Grant.
  // The sizes of several segments, of which the first `count` are needed and the rest are optional.
  // With these, `size` is only what a failure reports.
  std::vector<Bytes> chunks;
  bool to_share = false;  // For a shared buffer, so it must not come from a pool.
  // For kReservation: the driver has just refused the client this memory.
  bool driver_refused = false;
  // The core sets this if a quota does not let the request wait. It is then the answer in place of
  // a refusal.
  absl::Status cannot_wait;
  // For kReservation: it brings spilled memory back, and this is the least that it may be granted.
  std::optional<Bytes> restore_least;
  // For kReservation.
  bool movable = false;
  std::optional<Bytes> lent;
  bool default_wait = false;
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

// One charge of a Grant. A segment from a pool has a new `id` over old `memory`.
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

// The answer to Free and TrimPool, sent once the driver has taken back what they released.
struct Released {
  Bytes bytes;
};

struct Sealed;

// The answer to OpenShared.
struct Opened {
  SharedUseId use{};
  std::shared_ptr<const Sealed> sealed;  // Null if the caller has claimed the name.
  bool repeated = false;                 // An earlier call had this answer.
};

// What a suspended process has on one device.
struct SuspendedProcess {
  uint32_t pid = 0;
  DeviceIndex device = 0;
  Bytes spilled;
  Bytes moved;
  Bytes stayed;
  std::string why_stayed;
};

// The answer to Suspend.
struct Suspended {
  std::string job;
  std::vector<SuspendedProcess> processes;
};

struct Resumed {
  std::string job;
  bool was_suspended = false;
};

// What Effects::Reply sends. If it is a status, that is never OK.
using Answer = std::variant<Grant, Refusal, Released, absl::Status, Opened, Suspended>;

// What a client is asked to give back: memory that it holds but does not use, or whatever its
// application's pressure callback frees. The numbers equal those of the wire API.
enum class PressureKind : uint32_t { kIdle = 1, kCallback };
inline constexpr std::array kPressureKinds = {PressureKind::kIdle, PressureKind::kCallback};

// The place of `kind` in kPressureKinds.
constexpr size_t IndexOf(PressureKind kind) { return static_cast<size_t>(kind) - 1; }

// Asks a client to give memory back. The client answers with Broker::AnswerPressure.
struct Pressure {
  AskId ask{};
  DeviceIndex device = 0;
  Bytes bytes;
  PressureKind kind = PressureKind::kIdle;
  Duration answer_within{};
  Bytes shortfall;  // All that the waiters lack, of which `bytes` is this client's part.
};

// Tells a client that got a Pressure notice that the shortage is over.
struct Relief {
  DeviceIndex device = 0;
};

// Asks a client to move memory to the host. The client answers with Broker::UpdateSpill.
struct Spill {
  AskId ask{};
  DeviceIndex device = 0;
  Bytes bytes;
  Bytes most;
  Bytes host_limit;
  bool even_if_busy = false;
  Duration drain{};
};

struct DropKeptCopies {};

using Notice = std::variant<Pressure, Relief, Spill, DropKeptCopies>;

// The numbers equal those of the wire API.
enum class SpillOutcome : uint32_t { kDone, kBusy, kHostBudget, kHostFull, kFailed };

struct FinishedMove {
  bool restore = false;
  Bytes bytes;
  uint64_t duration_ns = 0;
};

// All of a client's figures about spilling on one device.
struct SpillUpdate {
  DeviceIndex device = 0;
  Bytes movable;
  Bytes spilled;
  Bytes host;
  Bytes kept;
  Bytes exported;
  std::string why_unmovable;
  std::optional<Duration> idle;
  AskId ask{};
  SpillOutcome outcome = SpillOutcome::kDone;
  std::vector<FinishedMove> moves;
  Bytes unmovable;
  bool exiting = false;
};

// The kinds of notice that a client answers.
struct Offer {
  bool idle = false;
  bool callback = false;
  bool spill = false;

  bool Has(PressureKind kind) const {
    switch (kind) {
      case PressureKind::kIdle:
        return idle;
      case PressureKind::kCallback:
        return callback;
    }
    return false;
  }
};

struct ProcessUse {
  uint32_t pid = 0;
  Bytes bytes;
  std::vector<uint32_t> ancestors;  // The parent first.
  // The core sets these two. `domain` is the one that the process is a client of. Failing that it
  // is the job of the nearest ancestor that is in one, and the process bypasses the broker.
  std::string domain;
  bool bypasses = false;
  bool stopped = false;  // By a signal or a debugger.
};

// A reading of the memory that is in use on a device, apart from the daemon's segments.
struct DeviceSample {
  Bytes used;
  // The part of `used` that the driver attributes to processes. Empty if the driver will not tell,
  // or if its pids are those of another namespace.
  std::vector<ProcessUse> processes;
  // `used` lacks the context that the daemon must make for the next plain buffer.
  bool lacks_daemon_context = false;
};

// Whom an operator's command is about: anyone, one pid, or a domain with all below it.
using Subject = std::variant<std::monostate, uint32_t, std::string>;

}  // namespace mb::core
