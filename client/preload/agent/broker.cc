#include "client/preload/agent/broker.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "client/preload/agent/absence.h"
#include "client/preload/agent/interrupts.h"
#include "client/preload/agent/log.h"
#include "client/preload/agent/now.h"
#include "common/base/size_spec.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/driver.h"
#include "membroker/buffer.h"
#include "membroker/failure.h"
#include "membroker/interrupt.h"
#include "membroker/pool.h"

namespace mb::preload {
namespace {

constexpr Duration kDefaultWait = std::chrono::minutes(5);
// Reclaim may take this long for a request that has no time left.
constexpr Duration kReclaimTime = std::chrono::seconds(1);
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
    if (info.backend == MEMBROKER_BACKEND_HOST
            ? index == device
            : absl::EqualsIgnoreCase(info.uuid, FormatUuid(uuid))) {
      return index;
    }
  }
  return std::nullopt;
}

// A device that the agent did not know of would be charged nothing, so any failure is an error.
absl::StatusOr<std::vector<CUuuid>> ListUuids(const Cuda& cuda) {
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

Refusal LastRefusal() {
  membroker_failure_info failure = MEMBROKER_INIT(membroker_failure_info);
  const bool refused = membroker_last_failure(&failure) == MEMBROKER_OK;
  return {membroker_last_error(), !refused || failure.reason == MEMBROKER_REASON_NEVER_FITS ||
                                      failure.reason == MEMBROKER_REASON_UNHEALTHY};
}

}  // namespace

// Made at the first request, so that a device which the program only lists is left alone.
class Broker::Reservation final : public Ledger {
 public:
  Reservation(Broker& broker, std::optional<uint32_t> index)
      : broker_(broker), client_(broker.client_), index_(index) {}

  std::optional<uint32_t> index() const { return index_; }

  Answer Grow(Bytes by, Bytes preferred, Duration wait, bool driver_refused) override {
    if (!index_) {
      return {.refusal = {{"the daemon does not manage this GPU; `membroker status` lists those "
                           "that it does",
                           true}}};
    }
    if (broker_.WhyNotWait() != nullptr) return Ask(by, preferred, Duration(), driver_refused);
    Wait state{broker_};
    const membroker_interrupt_check before = membroker_set_interrupt_check({Wait::Check, &state});
    Answer answer = Ask(by, preferred, wait, driver_refused);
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

  // A program that sizes itself by the whole device would then be refused, so the first figures are
  // worth the whole wait. The time counts from the first call that found the daemon away.
  std::optional<Usage> GetUsage() override {
    if (!index_) return std::nullopt;
    const Instant since = std::min(away_since_.load(), Now());
    const Instant deadline =
        After(since, heard_ ? std::min(broker_.wait_, kShortAbsence) : broker_.wait_);
    membroker_usage usage = MEMBROKER_INIT(membroker_usage);
    const auto ask = [&] {
      return membroker_client_get_usage(client_, MEMBROKER_DAEMON_DEVICE(*index_), &usage);
    };
    membroker_status status = UnlessAway(ask);
    if (WasAway(status)) {
      for (InterruptWatch watch; WasAway(status) && Now() < deadline && !broker_.WhyNotWait();) {
        if (Now() - since >= kLongWait) broker_.AnnounceAbsence();
        watch.Arm();
        std::this_thread::sleep_for(kUsagePause);
        status = UnlessAway(ask);
      }
    }
    away_since_ = WasAway(status) ? since : kNever;
    if (status != MEMBROKER_OK) return std::nullopt;
    heard_ = true;
    return Usage{Bytes(usage.limit_bytes), Bytes(usage.domain_used_bytes)};
  }

 private:
  struct Wait {
    static int32_t Check(void* user) {
      Wait& wait = *static_cast<Wait*>(user);
      if (!wait.watch) wait.watch.emplace();
      wait.watch->Arm();
      wait.ended = wait.broker.WhyNotWait();
      return wait.ended != nullptr ? 1 : 0;
    }

    const Broker& broker;
    std::optional<InterruptWatch> watch;  // Most requests are answered before the first check.
    const char* ended = nullptr;
  };

  Answer Ask(Bytes by, Bytes preferred, Duration wait, bool driver_refused) {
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

  Broker& broker_;
  membroker_client* const client_;
  const std::optional<uint32_t> index_;
  std::atomic<bool> heard_ = false;  // The daemon has told the usage before.
  std::atomic<Instant> away_since_ = kNever;
  std::mutex mutex_;
  membroker_reservation* handle_ = nullptr;
};

absl::StatusOr<Broker*> Broker::Attach(const Cuda& cuda, Bell& bell) {
  Duration wait = kDefaultWait;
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
                      ConnectWithin(wait, SwitchedOn("MEMBROKER_QUIET")));
  std::vector<std::optional<uint32_t>> indexes(uuids.size());
  for (CUdevice device = 0; device < std::ssize(uuids); ++device) {
    indexes[device] = FindDevice(client, device, uuids[device]);
  }
  return new Broker(indexes, bell, client, wait);
}

Broker::Broker(const std::vector<std::optional<uint32_t>>& indexes, Bell& bell,
               membroker_client* client, Duration wait)
    : bell_(bell),
      client_(client),
      wait_(wait),
      refusals_(Say),
      announced_(SwitchedOn("MEMBROKER_QUIET")) {
  for (const std::optional<uint32_t> index : indexes) {
    reservations_.push_back(std::make_unique<Reservation>(*this, index));
    accounts_.push_back(std::make_unique<Account>(*reservations_.back(), SystemClock(), bell));
  }
}

bool Broker::Take(CUdevice device, Bytes size, Bytes request, Instant deadline, Charge& charge) {
  if (size.zero()) return true;
  const std::optional<Refusal> refusal = account(device).Take(size, deadline, charge);
  if (refusal) Refuse(device, request, *refusal);
  return !refusal;
}

const char* Broker::WhyNotWait() const {
  if (exiting_ && !OnMainThread()) return "the program is exiting";
  return InterruptWatch::Interrupted() ? "the wait was interrupted" : nullptr;
}

void Broker::Refuse(CUdevice device, Bytes request, const Refusal& refusal) {
  const std::string line =
      absl::StrFormat("refused %s: %s", Describe(request, device), Printable(refusal.message));
  Debug("%s", line);
  refusals_.OnRefused(request, {line, refusal.final}, Now());
  bell_.Ring();
}

// The daemon may not see what is in the way for a second, or ever, so it is told. The pause is for
// an older one, which grants at once.
bool Broker::AwaitDriver(CUdevice device, Bytes request, Instant deadline) {
  const std::string cause =
      "the driver is out of memory although the ledger has room; `membroker status` shows the "
      "unmanaged memory";
  account(device).ReturnSlack();
  const Instant now = Now();
  if (now >= After(deadline, kReclaimTime) || WhyNotWait() != nullptr) {
    Refuse(device, request, {cause});
    return false;
  }
  const Duration waited = wait_ - (deadline - now);
  if (deadline != kNever && waited >= kLongWait && !announced_.exchange(true)) {
    Say(absl::StrFormat("waiting for %s: %s", Describe(request, device), cause));
  }
  Debug("the driver has no room for %d MiB", request.count() >> 20);
  {
    InterruptWatch watch;
    watch.Arm();
    std::this_thread::sleep_for(std::clamp(waited / 4, kShortestDriverPause, kLongestDriverPause));
  }
  // A pool or a graph may need less than this, so the job's own limit is no reason to give up.
  const Bytes size = request.zero() ? Account::kSmallestStep : request;
  if (account(device).Exceeds(size)) return true;
  Charge room;  // It becomes slack, which the next try takes.
  const auto refusal = account(device).Take(size, deadline, room, /*driver_refused=*/true);
  if (refusal) Refuse(device, request, *refusal);
  return !refusal;
}

absl::Status Broker::Listen(std::function<void(CUdevice)> on_ask) {
  on_ask_ = std::move(on_ask);
  const auto callback = [](const membroker_pressure* pressure, void* self) {
    static_cast<Broker*>(self)->OnPressure(pressure->device_index, Bytes(pressure->bytes));
  };
  if (membroker_client_on_idle_pressure(client_, callback, this, nullptr) != MEMBROKER_OK) {
    return absl::UnavailableError(membroker_last_error());
  }
  return absl::OkStatus();
}

void Broker::OnPressure(uint32_t daemon_index, Bytes wanted) {
  for (CUdevice device = 0; device < device_count(); ++device) {
    if (reservations_[device]->index() != daemon_index) continue;
    if (wanted.zero()) {
      Debug("relief on GPU %d", device);
    } else {
      Debug("asked for %d MiB on GPU %d", wanted.count() >> 20, device);
    }
    account(device).Press(wanted);
    if (!wanted.zero()) on_ask_(device);
  }
}

Instant Broker::Tend() {
  Instant next = refusals_.Flush(Now());
  for (const std::unique_ptr<Account>& account : accounts_) {
    next = std::min({next, account->Tend(), AnnounceWait(account->state().waiting_since, Now())});
  }
  return next;
}

void Broker::Freeze() {
  for (const std::unique_ptr<Account>& account : accounts_) account->Freeze();
  refusals_.Flush(kNever);
}

void Broker::AnnounceAbsence() {
  if (!announced_.exchange(true)) Say(AbsenceLine());
}

Instant Broker::AnnounceWait(Instant since, Instant now) {
  if (announced_ || since == kNever) return kNever;
  if (now < since + kLongWait) return since + kLongWait;
  std::array<char, 2048> line{};
  const auto describe = [&] {
    return membroker_client_describe_wait(client_, line.data(), line.size());
  };
  if (WasAway(UnlessAway(describe))) AnnounceAbsence();
  if (line[0] == '\0') return now + kLongWait;
  if (!announced_.exchange(true)) Say("waiting for " + Printable(line.data()));
  return kNever;
}

}  // namespace mb::preload
