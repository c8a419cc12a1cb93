#include "client/preload/agent/daemon/daemon_client.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <utility>

#include "client/abi/handles.h"
#include "client/preload/agent/base/interrupt_watch.h"
#include "client/preload/agent/base/log.h"
#include "client/preload/agent/base/now.h"
#include "client/preload/agent/base/timing.h"
#include "client/preload/agent/daemon/daemon_wait.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/driver.h"
#include "common/cuda/uuid.h"
#include "membroker/buffer.h"
#include "membroker/failure.h"
#include "membroker/pool.h"

namespace mb::preload {
namespace {

constexpr Duration kShortestDriverPause = std::chrono::milliseconds(5);
constexpr Duration kLongestDriverPause = std::chrono::milliseconds(200);
constexpr Duration kProbeInterval = std::chrono::milliseconds(100);
constexpr const char* kDriverIsFull =
    "the driver is out of memory although the daemon saw room; `membroker status` shows the "
    "unmanaged memory";

// Only a signal that comes after this ends the thread's wait for a restore. After an earlier one,
// the program is probably saving its work.
thread_local Instant restoring_since = kNever;
// What the thread's latest call of the program needs, as given to BeginWait.
thread_local Bytes call_needs;

bool OnMainThread() { return gettid() == getpid(); }

std::vector<membroker_device_info> ListDaemonDevices(membroker_client* client) {
  std::vector<membroker_device_info> devices;
  membroker_device_info info = MEMBROKER_INIT(membroker_device_info);
  while (membroker_client_get_device(client, MEMBROKER_DAEMON_DEVICE(std::ssize(devices)), &info) ==
         MEMBROKER_OK) {
    devices.push_back(info);
  }
  return devices;
}

// The daemon's index for one of this process's devices.
std::optional<uint32_t> FindDevice(const std::vector<membroker_device_info>& daemons,
                                   CUdevice device, const CUuuid& uuid) {
  for (int index = 0; index < std::ssize(daemons); ++index) {
    const membroker_device_info& info = daemons[index];
    if (info.backend == MEMBROKER_BACKEND_HOST ? index == device
                                               : SameUuid(info.uuid, FormatUuid(uuid))) {
      return index;
    }
  }
  return std::nullopt;
}

bool HasAnyCap(membroker_client* client, const std::vector<membroker_device_info>& daemons) {
  for (int index = 0; index < std::ssize(daemons); ++index) {
    membroker_usage usage = MEMBROKER_INIT(membroker_usage);
    membroker_client_get_usage(client, MEMBROKER_DAEMON_DEVICE(index), &usage);
    if (usage.limit_bytes < daemons[index].budget_bytes) return true;
  }
  return false;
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

// The daemon's message begins with what the agent asked it for, which is not what the program did.
std::string WithoutRequest(const std::string& message) {
  constexpr std::string_view kVerb = " was refused: ";
  const size_t verb = message.find(kVerb);
  return verb == std::string::npos ? message : message.substr(verb + kVerb.size());
}

// The size of a graph's memory is unknown until the driver has found it.
std::string SizeText(Bytes request) {
  return request.zero() ? "a graph's memory" : FormatBytes(request);
}

}  // namespace

absl::StatusOr<DaemonClient*> DaemonClient::Attach(const DriverApi& cuda, WakeEvent& wake) {
  JobEnvironment job = ReadJobEnvironment();
  MB_ASSIGN_OR_RETURN(const std::optional<Duration> wait, ParseWaitVariable(job.wait));
  MB_ASSIGN_OR_RETURN(const std::vector<CUuuid> uuids, ListUuids(cuda));
  MB_ASSIGN_OR_RETURN(membroker_client * client, ConnectWithin(job, wait.value_or(kDefaultWait)));
  std::unique_ptr<DaemonClient> daemon(new DaemonClient(std::move(job), wake, client, wait));
  MB_RETURN_IF_ERROR(daemon->AddDevices(uuids));
  return daemon.release();
}

DaemonClient::DaemonClient(JobEnvironment job, WakeEvent& wake, membroker_client* client,
                           std::optional<Duration> chosen_wait)
    : job_(std::move(job)),
      wake_(wake),
      client_(client),
      wait_(chosen_wait.value_or(kDefaultWait)),
      default_wait_(!chosen_wait),
      refusals_(PrintLine),
      wait_announced_(job_.quiet) {}

DaemonClient::Device::Device(DaemonClient& daemon, std::optional<uint32_t> index)
    : reservation(
          daemon.client_, index, daemon.default_wait_, [&daemon] { return daemon.WhyNotWait(); },
          daemon.wake_),
      tracker(reservation, SystemClock(), daemon.wake_),
      shortage(std::max(daemon.wait_, AgentTiming::kRememberShortage)) {}

absl::Status DaemonClient::AddDevices(const std::vector<CUuuid>& uuids) {
  const std::vector<membroker_device_info> daemons = ListDaemonDevices(client_);
  const Instant deadline = After(Now(), std::max(wait_, AgentTiming::kShortDaemonWait));
  for (const CUuuid& uuid : uuids) {
    const std::optional<uint32_t> index = FindDevice(daemons, device_count(), uuid);
    Device& device = *devices_.emplace_back(std::make_unique<Device>(*this, index));
    if (!index) {
      device.accounted = HasAnyCap(client_, daemons);
      continue;
    }
    device.budget = Bytes(daemons[*index].budget_bytes);
    // Later queries do not wait for the daemon. Without this one's answer the program would then
    // see the whole device, size itself by that, and be refused.
    while (device.tracker.GetUsage(), device.reservation.daemon_silent()) {
      if (Now() >= deadline) return absl::UnavailableError("the daemon has stopped answering");
      device.reservation.Probe(AgentTiming::kShortDaemonWait);
    }
  }
  return absl::OkStatus();
}

bool DaemonClient::HasCap(CUdevice device) {
  if (!Knows(device)) return false;
  Device& state = *devices_[device];
  return !state.reservation.index() || state.tracker.GetUsage().limit < state.budget;
}

bool DaemonClient::BeforeContext(CUdevice device) {
  if (!Knows(device) || devices_[device]->had_context) return true;
  Device& state = *devices_[device];
  if (state.reservation.index()) {
    Wait wait = BeginWait(device, Bytes());
    if (!AskForContext(device, &LibraryReservation::AdmitContext, wait, "a context")) return false;
  }
  state.had_context = true;
  tracker(device).GetUsage();
  return true;
}

void DaemonClient::OnContext(CUdevice device) {
  if (device < 0 || device >= device_count() || Knows(device)) return;
  if (devices_[device]->mentioned.exchange(true)) return;
  PrintLine(absl::StrFormat(
      "the daemon does not manage this process's CUDA device %d, so its memory is not shared; "
      "`membroker doctor` says why",
      device));
}

DaemonClient::Wait DaemonClient::BeginWait(CUdevice device, Bytes size) {
  call_needs = size;
  Device& state = *devices_[device];
  const Instant now = Now();
  if (state.shortage.Exists(now)) {
    const std::optional<JobUsage> usage = state.reservation.GetUsage();
    if (usage && state.shortage.Covers(size, state.tracker.state().used, usage->ceiling, now)) {
      return {now, Instant()};
    }
  }
  return {now, After(now, wait_)};
}

DaemonClient::Wait DaemonClient::BeginRestoreWait() const {
  const Instant now = Now();
  return {now, default_wait_ ? kNever : After(now, wait_)};
}

// A request that has waited for its turn up to the deadline or beyond must not fail because the
// driver then needs another try. One that was granted sooner than this was only such a try.
void DaemonClient::OnGranted(Instant asked, Wait& wait) const {
  const Instant now = Now();
  if (!default_wait_ || wait.deadline >= now + AgentTiming::kShortDaemonWait) return;
  if (now - asked > timing().reclaim * 2) wait.deadline = now + AgentTiming::kShortDaemonWait;
}

bool DaemonClient::Take(CUdevice device, Bytes size, Bytes request, Wait& wait,
                        TrackedBytes& tracked, Mobility mobility) {
  if (size.zero()) return true;
  const Instant asked = Now();
  if (const auto refusal = tracker(device).Take(size, wait.deadline, tracked, {mobility})) {
    OnRefused(device, request, Describe(SizeText(request), device), *refusal, wait);
    return false;
  }
  OnGranted(asked, wait);
  return true;
}

AgentTiming DaemonClient::timing() const {
  membroker_client_info info = MEMBROKER_INIT(membroker_client_info);
  membroker_client_get_info(client_, &info);  // A failure leaves zeros, which mean "unknown".
  return AgentTiming::FromDaemon(Duration(info.reclaim_ns), Duration(info.deadlock_ns));
}

const char* DaemonClient::WhyNotWait() const {
  if (exiting_ && !OnMainThread()) return "the program is exiting";
  const auto came = [](InterruptWatch::Signal signal) {
    return restoring_since == kNever ? InterruptWatch::CameLately(signal)
                                     : InterruptWatch::Latest(signal) > restoring_since;
  };
  // A handler usually saves the program's work, for which it needs its own memory back. A call that
  // needs more than was lent would have had to wait anyway.
  const bool waits_for_its_own = std::ranges::any_of(devices_, [](const auto& device) {
    const ReservationTracker::State state = device->tracker.state();
    return !state.spilled.zero() || (!state.lent.zero() && call_needs <= state.lent);
  });
  const bool interrupted = waits_for_its_own ? came(InterruptWatch::kSecondSigint) ||
                                                   (came(InterruptWatch::kSigint) && SigintRaises())
                                             : came(InterruptWatch::kAny);
  return interrupted ? "the wait was interrupted" : nullptr;
}

bool DaemonClient::SigintRaises() const {
  const std::lock_guard lock(sigint_mutex_);
  const Instant latest = InterruptWatch::Latest(InterruptWatch::kSigint);
  if (std::exchange(judged_sigint_, latest) == latest) return sigint_raises_;
  sigint_raises_ = interrupt_hooks_.sigint_raises();
  if (!sigint_raises_ && !job_.quiet) {
    PrintLine(
        "the program goes on when its memory is back; press Ctrl-C again to fail its call instead");
  }
  return sigint_raises_;
}

std::string DaemonClient::Describe(std::string_view what, CUdevice device) const {
  const std::optional<uint32_t> index = devices_[device]->reservation.index();
  return index ? absl::StrFormat("%s on device %d", what, *index)
               : absl::StrFormat("%s on this process's CUDA device %d", what, device);
}

void DaemonClient::OnRefused(CUdevice device, Bytes request, const std::string& what,
                             const RefusalMessage& refusal, const Wait& wait) {
  const std::string line =
      absl::StrFormat("refused %s: %s", what, Printable(WithoutRequest(refusal.message)));
  Debug("%s", line);
  refusals_.OnRefused(request, {line, refusal.final}, Now());
  wake_.Signal();
  if (OnMainThread() && (InterruptWatch::CameLately(InterruptWatch::kAny) ||
                         InterruptWatch::Latest(InterruptWatch::kAny) > wait.began)) {
    interrupt_hooks_.on_interrupted();
  }
  if (refusal.final || Now() < wait.deadline || wait_ == Duration()) return;
  if (const std::optional<JobUsage> usage = devices_[device]->reservation.GetUsage()) {
    devices_[device]->shortage.OnTimedOut(request, usage->ceiling, Now());
  }
}

// The daemon holds a request that the driver has refused until memory returns to the driver, but a
// retry still needs a pause of its own. A request past the job's limit is never sent. And two
// refused processes would wake each other without end, since each returns its reservation before it
// asks again.
bool DaemonClient::PauseBeforeDriverRetry(const Wait& wait) {
  const Instant now = Now();
  if (now >= After(wait.deadline, timing().reclaim) || WhyNotWait() != nullptr) return false;
  InterruptWatch watch;
  watch.Arm();
  std::this_thread::sleep_for(
      std::clamp((now - wait.began) / 4, kShortestDriverPause, kLongestDriverPause));
  return true;
}

// The daemon may take a second to see what fills the device, or never see it, so the next request
// tells it that the driver has refused.
bool DaemonClient::AwaitDriver(CUdevice device, Bytes request, Wait& wait, Mobility mobility) {
  const std::string what = Describe(SizeText(request), device);
  tracker(device).ReturnSlack();
  Debug("the driver has no room for %d MiB", request.count() >> 20);
  if (!PauseBeforeDriverRetry(wait)) {
    OnRefused(device, request, what, {kDriverIsFull}, wait);
    return false;
  }
  if (Now() - wait.began >= timing().announce_wait_after && !wait_announced_.exchange(true)) {
    PrintLine(absl::StrFormat("waiting for %s: %s", what, kDriverIsFull));
  }
  // A pool or a graph may need less than this, so the job's own limit is no reason to give up.
  const Bytes size = request.zero() ? ReservationTracker::kSmallestStep : request;
  if (tracker(device).WouldExceedLimit(size)) return true;
  TrackedBytes room;
  const Instant asked = Now();
  if (const auto refusal = tracker(device).Take(size, wait.deadline, room,
                                                {.mobility = mobility, .driver_refused = true})) {
    OnRefused(device, request, what, *refusal, wait);
    return false;
  }
  room.Undo();  // It becomes slack, which the next try takes.
  OnGranted(asked, wait);
  return true;
}

bool DaemonClient::AwaitRoomForContext(CUdevice device, Wait& wait, const char* what) {
  Debug("the driver has no room for %s", what);
  if (PauseBeforeDriverRetry(wait)) {
    return AskForContext(device, &LibraryReservation::AwaitRoomForContext, wait, what);
  }
  OnRefused(device, Bytes(), Describe(what, device), {kDriverIsFull}, wait);
  return false;
}

bool DaemonClient::AskForContext(CUdevice device, ContextRequest request, Wait& wait,
                                 const char* what) {
  Device& state = *devices_[device];
  // From the first try on, since each one may be short.
  state.context_waiting_since = wait.began;
  wake_.Signal();
  const Instant asked = Now();
  const std::optional<RefusalMessage> refusal =
      (state.reservation.*request)(std::max(wait.deadline - asked, Duration()));
  state.context_waiting_since = kNever;
  if (refusal) {
    OnRefused(device, Bytes(), Describe(what, device), *refusal, wait);
    return false;
  }
  OnGranted(asked, wait);
  return true;
}

bool DaemonClient::MaySpill() const {
  const v1::AttachResponse& attached = client_->client->attachment()->attach_response();
  return attached.has_why_no_spill() && attached.why_no_spill().empty() &&
         std::any_of(devices_.begin(), devices_.end(),
                     [](const auto& device) { return device->reservation.index().has_value(); });
}

void DaemonClient::HandleSpillsWith(bool offers, std::function<void(const v1::Notice&)> on_notice) {
  client_->client->notice_handler().SetSpillHandler(offers, std::move(on_notice));
}

bool DaemonClient::UpdateSpill(CUdevice device, v1::UpdateSpillRequest request) {
  const LibraryReservation& reservation = devices_[device]->reservation;
  const std::optional<uint32_t> index = reservation.index();
  if (!index || (device_count() > 1 && !reservation.opened())) return true;
  const memory::Client& client = *client_->client;
  request.set_device(client.devices().info(*index).uuid());
  return !connection::Undelivered(
      client.attachment()
          ->Call<v1::UpdateSpillResponse>(request, connection::RetryPolicy::Brief())
          .status());
}

bool DaemonClient::TakeToRestore(Bytes size, Bytes least, const Wait& wait, bool driver_refused,
                                 TrackedBytes& tracked) {
  restoring_since = wait.began;
  if (OnMainThread()) InterruptWatch::OnHandledBefore(wait.began);
  std::optional<RefusalMessage> refusal = RefusalMessage{kDriverIsFull};
  if (!driver_refused || PauseBeforeDriverRetry(wait)) {
    refusal = tracker(0).TakeToRestore(size, least, wait.deadline, tracked, driver_refused);
  }
  restoring_since = kNever;
  if (!refusal) return true;
  refusal->final = true;
  OnRefused(0, size, "bringing " + FormatBytes(size) + " back from the host", *refusal, wait);
  return false;
}

absl::Status DaemonClient::HandlePressureWith(OnPressureFunction on_pressure) {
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
    if (devices_[device]->reservation.index() != daemon_index) continue;
    if (wanted.zero()) {
      Debug("relief on CUDA device %d", device);
    } else {
      Debug("asked for %d MiB on CUDA device %d", wanted.count() >> 20, device);
    }
    tracker(device).SetPressure(wanted);
    if (wanted.zero()) continue;
    // A tenth of the time is left for the answer to travel.
    const Instant due = client_->client->notice_handler().idle_answer_due(daemon_index);
    on_pressure_(device, due - (due - Now()) / 10);
  }
}

Bytes DaemonClient::Shortfall(CUdevice device) const {
  const std::optional<uint32_t> index = devices_[device]->reservation.index();
  return index ? client_->client->notice_handler().shortfall(*index) : Bytes();
}

void DaemonClient::ReportCachesWith(std::function<std::vector<Bytes>()> measure) {
  client_->client->notice_handler().SetCacheReporter(
      [this, measure = std::move(measure)](v1::ClientReport& report) {
        const std::vector<Bytes> unused = measure();
        for (CUdevice device = 0; device < device_count(); ++device) {
          const std::optional<uint32_t> index = devices_[device]->reservation.index();
          if (!index || unused[device].zero()) continue;
          v1::CacheReport& cache = *report.add_caches();
          cache.set_device(*index);
          cache.set_unused_bytes(unused[device].count());
        }
      });
}

Instant DaemonClient::RunUpkeep() {
  Instant next = refusals_.Flush(Now());
  for (const std::unique_ptr<Device>& device : devices_) {
    const Instant waiting_since =
        std::min(device->tracker.state().waiting_since, device->context_waiting_since.load());
    next = std::min({next, device->tracker.RunUpkeep(), AnnounceWait(waiting_since, Now())});
    if (!device->reservation.daemon_silent()) continue;
    device->reservation.Probe(kProbeInterval);
    next = std::min(next, Now() + kProbeInterval);
  }
  return next;
}

void DaemonClient::Freeze() {
  for (const std::unique_ptr<Device>& device : devices_) device->tracker.Freeze();
  refusals_.Flush(kNever);
}

Instant DaemonClient::AnnounceWait(Instant since, Instant now) {
  if (since == kNever) return kNever;
  const Duration delay = timing().announce_wait_after;
  if (now < since + delay) return since + delay;
  StartDaemonIfOnDemand(job_);
  // The first pause for another job's turn is explained even if an earlier wait was.
  const bool may_pause = !job_.quiet && !pause_announced_ && MaySpill();
  if (wait_announced_ && !may_pause) return job_.starter.empty() ? kNever : now + delay;
  v1::DescribeWaitResponse wait;
  const auto describe = [&]() -> absl::Status {
    MB_ASSIGN_OR_RETURN(wait, client_->client->attachment()->Call<v1::DescribeWaitResponse>(
                                  v1::DescribeWaitRequest()));
    return absl::OkStatus();
  };
  if (DaemonWasAway(CallWithin(AgentTiming::kQueryTimeout, [&] { return abi::Guard(describe); })) &&
      !wait_announced_.exchange(true)) {
    PrintLine(WaitingForDaemonLine(job_));
  }
  if (wait.line().empty()) return now + delay;
  const bool first_pause = wait.paused() && !std::exchange(pause_announced_, true);
  if (!wait_announced_.exchange(true) || first_pause) {
    PrintLine("waiting for " + Printable(wait.line()));
  }
  return now + delay;
}

}  // namespace mb::preload
