#include "client/preload/agent/daemon/daemon_client.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <thread>
#include <utility>

#include "client/preload/agent/base/interrupt_watch.h"
#include "client/preload/agent/base/log.h"
#include "client/preload/agent/base/now.h"
#include "client/preload/agent/base/timing.h"
#include "client/preload/agent/daemon/daemon_wait.h"
#include "common/base/size_spec.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/driver.h"
#include "common/cuda/uuid.h"
#include "membroker/buffer.h"
#include "membroker/failure.h"
#include "membroker/interrupt.h"
#include "membroker/pool.h"

namespace mb::preload {
namespace {

constexpr Duration kShortestDriverPause = std::chrono::milliseconds(5);
constexpr Duration kLongestDriverPause = std::chrono::milliseconds(200);
constexpr Duration kUsagePause = std::chrono::milliseconds(20);

bool OnMainThread() { return gettid() == getpid(); }

// The daemon's index for one of this process's devices.
std::optional<uint32_t> FindDevice(membroker_client* client, CUdevice device, const CUuuid& uuid) {
  membroker_device_info info = MEMBROKER_INIT(membroker_device_info);
  for (int index = 0;
       membroker_client_get_device(client, MEMBROKER_DAEMON_DEVICE(index), &info) == MEMBROKER_OK;
       ++index) {
    if (info.backend == MEMBROKER_BACKEND_HOST ? index == device
                                               : SameUuid(info.uuid, FormatUuid(uuid))) {
      return index;
    }
  }
  return std::nullopt;
}

// A device that the agent did not know of would be charged nothing, so any failure is an error.
absl::StatusOr<std::vector<CUuuid>> ListUuids(const DriverApi& cuda) {
  int count = 0;
  CUresult result = cuda.DeviceGetCount(&count);
  std::vector<CUuuid> uuids(count);
  for (CUdevice device = 0; result == CUDA_SUCCESS && device < count; ++device) {
    result = cuda.DeviceGetUuid(&uuids[device], device);
  }
  if (result == CUDA_SUCCESS) return uuids;
  return absl::InternalError(
      absl::StrFormat("the driver failed to list its GPUs, with error %d; see `nvidia-smi`",
                      static_cast<int>(result)));
}

// The size of a graph's memory is unknown until the driver has found it.
std::string Describe(Bytes request, CUdevice device) {
  return absl::StrFormat("%s on GPU %d", request.zero() ? "a graph's memory" : FormatBytes(request),
                         device);
}

RefusalMessage LastRefusal() {
  membroker_failure_info failure = MEMBROKER_INIT(membroker_failure_info);
  const bool refused = membroker_last_failure(&failure) == MEMBROKER_OK;
  return {membroker_last_error(), !refused || failure.reason == MEMBROKER_REASON_NEVER_FITS ||
                                      failure.reason == MEMBROKER_REASON_UNHEALTHY};
}

}  // namespace

// A DaemonReservation over the C library. The reservation is made at the first request, so that a
// device which the program only lists is left alone.
class DaemonClient::LibraryReservation final : public DaemonReservation {
 public:
  LibraryReservation(DaemonClient& daemon, std::optional<uint32_t> index)
      : daemon_(daemon), client_(daemon.client_), index_(index) {}

  std::optional<uint32_t> index() const { return index_; }

  GrowResult Grow(Bytes by, Bytes preferred, Duration wait, bool driver_refused) override {
    if (!index_) {
      return {.refusal = {{"the daemon does not manage this GPU; `membroker status` lists those "
                           "that it does",
                           true}}};
    }
    if (daemon_.WhyNotWait() != nullptr)
      return RequestGrowth(by, preferred, Duration(), driver_refused);
    WaitState state{daemon_};
    const membroker_interrupt_check before =
        membroker_set_interrupt_check({WaitState::Check, &state});
    GrowResult answer = RequestGrowth(by, preferred, wait, driver_refused);
    membroker_set_interrupt_check(before);
    if (answer.refusal && state.ended != nullptr) answer.refusal = {state.ended};
    return answer;
  }

  void Shrink(Bytes by, Bytes slack_left) override {
    if (membroker_reservation_shrink_to_slack(handle_, by.count(), slack_left.count()) !=
        MEMBROKER_OK) {
      Debug("cannot shrink: %s", membroker_last_error());
    } else if (!by.zero()) {
      Debug("shrink %d MiB, keeping %d MiB of slack", by.count() >> 20, slack_left.count() >> 20);
    }
  }

  // Without an answer the program would see the whole device, size itself by that, and be refused.
  // So the first call waits for an absent daemon as long as an allocation would, and later ones
  // only briefly. The time counts from the first call that found the daemon away.
  std::optional<JobUsage> GetUsage() override {
    if (!index_) return std::nullopt;
    const Instant since = std::min(away_since_.load(), Now());
    const Instant deadline =
        After(since, usage_known_ ? std::min(daemon_.wait_, AgentTiming::kShortDaemonWait)
                                  : daemon_.wait_);
    membroker_usage usage = MEMBROKER_INIT(membroker_usage);
    const auto ask = [&] {
      return membroker_client_get_usage(client_, MEMBROKER_DAEMON_DEVICE(*index_), &usage);
    };
    membroker_status status = CallUnlessDaemonAway(ask);
    if (DaemonWasAway(status)) {
      for (InterruptWatch watch;
           DaemonWasAway(status) && Now() < deadline && !daemon_.WhyNotWait();) {
        if (Now() - since >= daemon_.timing().announce_wait_after) daemon_.AnnounceDaemonAway();
        watch.Arm();
        std::this_thread::sleep_for(kUsagePause);
        status = CallUnlessDaemonAway(ask);
      }
    }
    away_since_ = DaemonWasAway(status) ? since : kNever;
    if (status != MEMBROKER_OK) return std::nullopt;
    usage_known_ = true;
    return JobUsage{Bytes(usage.limit_bytes), Bytes(usage.domain_used_bytes)};
  }

 private:
  struct WaitState {
    static int32_t Check(void* user) {
      WaitState& wait = *static_cast<WaitState*>(user);
      if (!wait.watch) wait.watch.emplace();
      wait.watch->Arm();
      wait.ended = wait.daemon.WhyNotWait();
      return wait.ended != nullptr ? 1 : 0;
    }

    const DaemonClient& daemon;
    std::optional<InterruptWatch> watch;  // Most requests are answered before the first check.
    const char* ended = nullptr;
  };

  GrowResult RequestGrowth(Bytes by, Bytes preferred, Duration wait, bool driver_refused) {
    const Instant began = Now();
    const Instant deadline = After(began, wait);
    membroker_status status = Open();
    if (status != MEMBROKER_OK) {
      while (status == MEMBROKER_ERROR_NO_DAEMON && Now() < deadline) status = Open();
      if (status != MEMBROKER_OK) return {.refusal = LastRefusal()};
      if (deadline != kNever) wait = std::max(deadline - Now(), Duration());
    }
    membroker_grow_options options{sizeof options, static_cast<uint64_t>(wait.count()),
                                   preferred.count()};
    if (driver_refused) options.flags = MEMBROKER_GROW_DRIVER_REFUSED;
    uint64_t granted = 0;
    if (membroker_reservation_grow_ahead(handle_, by.count(), &options, &granted) != MEMBROKER_OK) {
      return {.refusal = LastRefusal()};
    }
    Debug("grow %d MiB, got %d MiB after %d us", by.count() >> 20, granted >> 20,
          (Now() - began).count() / 1000);
    return {Bytes(granted)};
  }

  membroker_status Open() {
    const std::lock_guard lock(mutex_);
    if (handle_ != nullptr) return MEMBROKER_OK;
    return membroker_reservation_create_empty(client_, MEMBROKER_DAEMON_DEVICE(*index_), &handle_);
  }

  DaemonClient& daemon_;
  membroker_client* const client_;
  const std::optional<uint32_t> index_;
  std::atomic<bool> usage_known_ = false;  // The daemon has told the usage before.
  std::atomic<Instant> away_since_ = kNever;
  std::mutex mutex_;
  membroker_reservation* handle_ = nullptr;
};

absl::StatusOr<DaemonClient*> DaemonClient::Attach(const DriverApi& cuda, WakeEvent& wake) {
  Duration wait = AgentTiming::kDefaultWait;
  if (const char* text = std::getenv("MEMBROKER_WAIT"); text != nullptr && *text != '\0') {
    const absl::StatusOr<Duration> parsed = ParseDuration(text);
    if (!parsed.ok()) {
      return absl::InvalidArgumentError("MEMBROKER_WAIT: " +
                                        std::string(parsed.status().message()));
    }
    wait = *parsed;
  }
  MB_ASSIGN_OR_RETURN(const std::vector<CUuuid> uuids, ListUuids(cuda));
  MB_ASSIGN_OR_RETURN(membroker_client * client,
                      ConnectWithin(wait, IsEnvFlagSet("MEMBROKER_QUIET")));
  std::vector<std::optional<uint32_t>> indexes(uuids.size());
  for (CUdevice device = 0; device < std::ssize(uuids); ++device) {
    indexes[device] = FindDevice(client, device, uuids[device]);
  }
  return new DaemonClient(indexes, wake, client, wait);
}

DaemonClient::DaemonClient(const std::vector<std::optional<uint32_t>>& indexes, WakeEvent& wake,
                           membroker_client* client, Duration wait)
    : wake_(wake),
      client_(client),
      wait_(wait),
      refusals_(PrintLine),
      wait_announced_(IsEnvFlagSet("MEMBROKER_QUIET")) {
  for (const std::optional<uint32_t> index : indexes) {
    reservations_.push_back(std::make_unique<LibraryReservation>(*this, index));
    trackers_.push_back(
        std::make_unique<ReservationTracker>(*reservations_.back(), SystemClock(), wake));
  }
}

bool DaemonClient::Take(CUdevice device, Bytes size, Bytes request, Instant deadline,
                        TrackedBytes& tracked) {
  if (size.zero()) return true;
  const std::optional<RefusalMessage> refusal = tracker(device).Take(size, deadline, tracked);
  if (refusal) ReportRefusal(device, request, *refusal);
  return !refusal;
}

AgentTiming DaemonClient::timing() const {
  membroker_client_info info = MEMBROKER_INIT(membroker_client_info);
  membroker_client_get_info(client_, &info);  // A failure leaves zeros, which mean "unknown".
  return AgentTiming::FromDaemon(Duration(info.reclaim_ns), Duration(info.deadlock_ns));
}

const char* DaemonClient::WhyNotWait() const {
  if (exiting_ && !OnMainThread()) return "the program is exiting";
  return InterruptWatch::Interrupted() ? "the wait was interrupted" : nullptr;
}

void DaemonClient::ReportRefusal(CUdevice device, Bytes request, const RefusalMessage& refusal) {
  const std::string line =
      absl::StrFormat("refused %s: %s", Describe(request, device), Printable(refusal.message));
  Debug("%s", line);
  refusals_.OnRefused(request, {line, refusal.final}, Now());
  wake_.Signal();
}

// The daemon may take a second to see what fills the device, or never see it, so the next request
// tells it that the driver has refused.
//
// The daemon holds that request until memory returns to the driver, but this loop still needs a
// pause of its own. A request past the job's limit is never sent. And two refused processes would
// wake each other without end, since each returns its reservation before it asks again.
bool DaemonClient::AwaitDriver(CUdevice device, Bytes request, Instant deadline) {
  const std::string cause =
      "the driver is out of memory although the ledger has room; `membroker status` shows the "
      "unmanaged memory";
  tracker(device).ReturnSlack();
  const Instant now = Now();
  if (now >= After(deadline, timing().reclaim) || WhyNotWait() != nullptr) {
    ReportRefusal(device, request, {cause});
    return false;
  }
  const Duration waited = wait_ - (deadline - now);
  if (deadline != kNever && waited >= timing().announce_wait_after &&
      !wait_announced_.exchange(true)) {
    PrintLine(absl::StrFormat("waiting for %s: %s", Describe(request, device), cause));
  }
  Debug("the driver has no room for %d MiB", request.count() >> 20);
  {
    InterruptWatch watch;
    watch.Arm();
    std::this_thread::sleep_for(std::clamp(waited / 4, kShortestDriverPause, kLongestDriverPause));
  }
  // A pool or a graph may need less than this, so the job's own limit is no reason to give up.
  const Bytes size = request.zero() ? ReservationTracker::kSmallestStep : request;
  if (tracker(device).WouldExceedLimit(size)) return true;
  TrackedBytes room;  // It becomes slack, which the next try takes.
  const auto refusal = tracker(device).Take(size, deadline, room, /*driver_refused=*/true);
  if (refusal) ReportRefusal(device, request, *refusal);
  return !refusal;
}

absl::Status DaemonClient::HandlePressureWith(std::function<void(CUdevice)> on_pressure) {
  on_pressure_ = std::move(on_pressure);
  const auto callback = [](const membroker_pressure* pressure, void* self) {
    static_cast<DaemonClient*>(self)->OnPressure(pressure->device_index, Bytes(pressure->bytes));
  };
  if (membroker_client_on_idle_pressure(client_, callback, this, nullptr) != MEMBROKER_OK) {
    return absl::UnavailableError(membroker_last_error());
  }
  return absl::OkStatus();
}

void DaemonClient::OnPressure(uint32_t daemon_index, Bytes wanted) {
  for (CUdevice device = 0; device < device_count(); ++device) {
    if (reservations_[device]->index() != daemon_index) continue;
    if (wanted.zero()) {
      Debug("relief on GPU %d", device);
    } else {
      Debug("asked for %d MiB on GPU %d", wanted.count() >> 20, device);
    }
    tracker(device).SetPressure(wanted);
    if (!wanted.zero()) on_pressure_(device);
  }
}

Instant DaemonClient::RunUpkeep() {
  Instant next = refusals_.Flush(Now());
  for (const std::unique_ptr<ReservationTracker>& tracker : trackers_) {
    next =
        std::min({next, tracker->RunUpkeep(), AnnounceWait(tracker->state().waiting_since, Now())});
  }
  return next;
}

void DaemonClient::Freeze() {
  for (const std::unique_ptr<ReservationTracker>& tracker : trackers_) tracker->Freeze();
  refusals_.Flush(kNever);
}

void DaemonClient::AnnounceDaemonAway() {
  if (!wait_announced_.exchange(true)) PrintLine(WaitingForDaemonLine());
}

Instant DaemonClient::AnnounceWait(Instant since, Instant now) {
  if (wait_announced_ || since == kNever) return kNever;
  const Duration delay = timing().announce_wait_after;
  if (now < since + delay) return since + delay;
  std::array<char, 2048> line{};
  const auto describe = [&] {
    return membroker_client_describe_wait(client_, line.data(), line.size());
  };
  if (DaemonWasAway(CallUnlessDaemonAway(describe))) AnnounceDaemonAway();
  if (line[0] == '\0') return now + delay;
  if (!wait_announced_.exchange(true)) PrintLine("waiting for " + Printable(line.data()));
  return kNever;
}

}  // namespace mb::preload
