#include "client/memory/reservation.h"

#include <algorithm>
#include <mutex>

#include "absl/strings/str_format.h"
#include "client/memory/attempts.h"
#include "common/base/status_macros.h"

namespace mb::memory {
namespace {

template <typename Wire, typename Response>
struct PlainRequest final : MemoryRequest {
  PlainRequest(const Client& owner, DeviceIndex on) : client(owner), device(on) {
    wire.set_device(owner.devices().info(device).uuid());
  }
  AttemptOutcome Try(Attempt& attempt) override {
    attempt.wire.set_default_wait(default_wait);
    return SendAttempt(client, wire, attempt, response);
  }
  absl::Status Run(QueueWait wait) {
    default_wait = wait.is_default;
    return RunAttempts(client, device, wait.time, *this);
  }

  const Client& client;
  const DeviceIndex device;
  bool default_wait = false;
  Wire wire;
  Response response;
};

using GrowthRequest = PlainRequest<v1::ReserveRequest, v1::ReserveResponse>;

}  // namespace

absl::Status BindDevice(const Client& client, DeviceIndex device, QueueWait wait) {
  PlainRequest<v1::BindRequest, v1::BindResponse> request(client, device);
  return request.Run(wait);
}

absl::Status AwaitRoomForContext(const Client& client, DeviceIndex device, QueueWait wait) {
  PlainRequest<v1::BindRequest, v1::BindResponse> request(client, device);
  request.wire.set_for_context(true);
  return request.Run(wait);
}

absl::Status AdmitContext(const Client& client, DeviceIndex device, QueueWait wait) {
  PlainRequest<v1::BindRequest, v1::BindResponse> request(client, device);
  request.wire.set_before_context(true);
  return request.Run(wait);
}

struct Reservation::State final : connection::ReconnectObserver {
  State(std::shared_ptr<Client> owner, DeviceIndex on)
      : client(std::move(owner)), device(on), last_client_id(client->attachment()->client_id()) {}

  ChargeId Id() {
    const std::lock_guard lock(mutex);
    return id;
  }

  absl::Status SendShrink(ChargeId charge, Bytes by, std::optional<Bytes> slack = std::nullopt,
                          std::optional<Bytes> lent = std::nullopt) const {
    v1::ShrinkRequest request;
    request.set_reservation_id(Raw(charge));
    request.set_size_bytes(by.count());
    if (slack) request.set_slack_bytes(slack->count());
    if (lent) request.set_lent_bytes(lent->count());
    return client->attachment()->GiveBack<v1::ShrinkResponse>(request);
  }

  void OnReconnected() override {
    const uint64_t present = client->attachment()->client_id();
    if (present != last_client_id && Renew(Instant()).ok()) last_client_id = present;
  }

  // Makes the reservation again, if the daemon does not know it.
  absl::Status Renew(Instant reconnect_by) {
    const std::lock_guard one_at_a_time(renewing);
    v1::ShrinkRequest probe;
    probe.set_reservation_id(Raw(Id()));
    if (probe.reservation_id() == 0) return absl::OkStatus();
    absl::Status known = client->attachment()
                             ->Call<v1::ShrinkResponse>(probe, {.reconnect_by = reconnect_by})
                             .status();
    if (!absl::IsNotFound(known)) return known;

    std::unique_lock lock(mutex);
    const Bytes wanted = size;
    lock.unlock();
    MB_ASSIGN_OR_RETURN(v1::Reservation made, RequestNew(wanted, reconnect_by));
    if (made.id() == 0) {
      MB_ASSIGN_OR_RETURN(made, RequestNew(Bytes(), reconnect_by));
    }
    const ChargeId fresh{made.id()};
    const Bytes charged(made.size_bytes());
    lock.lock();
    if (id == ChargeId{}) {
      lock.unlock();
      return client->Release(device, {{.id = fresh}}, /*finished=*/true);
    }
    id = fresh;
    uncharged = size - charged;
    const Bytes excess = charged - size;
    lock.unlock();
    return excess.zero() ? absl::OkStatus() : SendShrink(fresh, excess);
  }

  // A new reservation, without a wait or the failure callback. It has no id if it was refused.
  absl::StatusOr<v1::Reservation> RequestNew(Bytes wanted, Instant reconnect_by) const {
    GrowthRequest request(*client, device);
    request.wire.set_size_bytes(wanted.count());
    request.wire.set_empty(wanted.zero());
    Attempt attempt{.request_id = connection::NewRequestId(), .reconnect_by = reconnect_by};
    MB_RETURN_IF_ERROR(request.Try(attempt).status());
    return request.response.reservation();
  }

  const std::shared_ptr<Client> client;
  const DeviceIndex device;
  uint64_t last_client_id;  // The client that was last seen to have it. Only for OnReconnected.
  // Recursive, because an interrupt check may call the library. No free takes it.
  std::recursive_mutex renewing;
  std::mutex mutex;
  ChargeId id{};  // Zero before it is made and after its release.
  Bytes size;
  Bytes uncharged;  // The part of `size` that only a former daemon knew of.
};

Reservation::Reservation(std::shared_ptr<Client> client, DeviceIndex device)
    : state_(std::make_shared<State>(std::move(client), device)) {
  state_->client->attachment()->AddObserver(state_);
}

absl::Status Reservation::MakeEmpty() {
  GrowthRequest request(*state_->client, state_->device);
  request.wire.set_empty(true);
  MB_RETURN_IF_ERROR(request.Run({}));
  const std::lock_guard lock(state_->mutex);
  state_->id = ChargeId{request.response.reservation().id()};
  return absl::OkStatus();
}

absl::StatusOr<Bytes> Reservation::Grow(const Growth& growth) {
  if (growth.by.zero())
    return absl::InvalidArgumentError("the size to reserve must be above 0 bytes");
  GrowthRequest request(*state_->client, state_->device);
  request.wire.set_size_bytes(growth.by.count());
  request.wire.set_preferred_bytes(growth.preferred.count());
  request.wire.set_driver_refused(growth.driver_refused);
  if (growth.slack) request.wire.set_slack_bytes(growth.slack->count());
  if (growth.restore_least) request.wire.set_restore_least_bytes(growth.restore_least->count());
  request.wire.set_movable(growth.movable);
  if (growth.lent) request.wire.set_lent_bytes(growth.lent->count());
  QueueWait wait = growth.wait;
  for (const Instant deadline = After(SystemClock().Now(), wait.time);;) {
    request.wire.set_reservation_id(Raw(id()));
    const absl::Status status = request.Run(wait);
    if (status.ok()) break;
    if (!absl::IsNotFound(status)) return status;
    MB_RETURN_IF_ERROR(state_->Renew(connection::RetryPolicy::ReconnectDeadline(deadline)));
    if (Raw(id()) == request.wire.reservation_id()) return status;
    if (deadline != kNever && !wait.is_default)
      wait.time = std::max(deadline - SystemClock().Now(), Duration());
  }
  if (!request.response.has_reservation()) {
    return absl::InternalError("the daemon's answer is neither a reservation nor a refusal");
  }
  const ChargeId grown{request.response.reservation().id()};
  const Bytes added(request.response.reservation().added_bytes());
  const std::lock_guard lock(state_->mutex);
  if (state_->id == ChargeId{}) state_->id = grown;
  state_->size += added;
  if (state_->id != grown) state_->uncharged += added;
  return added;
}

absl::Status Reservation::Shrink(Bytes by, std::optional<Bytes> slack, std::optional<Bytes> lent) {
  std::unique_lock lock(state_->mutex);
  const ChargeId charge = state_->id;
  if (by > state_->size) {
    return absl::InvalidArgumentError(
        absl::StrFormat("reservation %d has %s, so it cannot shrink by %s", Raw(charge),
                        FormatBytes(state_->size), FormatBytes(by)));
  }
  const Bytes charged = by - state_->uncharged;
  state_->uncharged -= by - charged;
  state_->size -= by;
  lock.unlock();
  return state_->client->idle_memory().CountFree(
      state_->device, by, [&] { return state_->SendShrink(charge, charged, slack, lent); });
}

absl::Status Reservation::Release() {
  std::unique_lock lock(state_->mutex);
  const heap::Segment charge{.id = std::exchange(state_->id, {}), .size = state_->size};
  lock.unlock();
  return state_->client->Release(state_->device, {charge}, /*finished=*/true);
}

ChargeId Reservation::id() const { return state_->Id(); }

Bytes Reservation::size() const {
  const std::lock_guard lock(state_->mutex);
  return state_->size;
}

}  // namespace mb::memory
