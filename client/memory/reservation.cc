#include "client/memory/reservation.h"

#include <algorithm>
#include <mutex>

#include "absl/strings/str_format.h"
#include "client/memory/attempts.h"
#include "common/base/status_macros.h"

namespace mb::memory {
namespace {

template <typename Wire, typename Response>
struct PlainRequest final : Request {
  PlainRequest(const Client& owner, DeviceIndex device) : client(owner) {
    wire.set_device(owner.devices().info(device).uuid());
  }
  Outcome Try(Attempt& attempt) override { return Send(client, wire, attempt, response); }

  const Client& client;
  Wire wire;
  Response response;
};

using GrowthRequest = PlainRequest<v1::ReserveRequest, v1::ReserveResponse>;

}  // namespace

absl::Status BindDevice(const Client& client, DeviceIndex device, Duration wait) {
  PlainRequest<v1::BindRequest, v1::BindResponse> request(client, device);
  return RunAttempts(client, device, wait, request);
}

struct Reservation::Books final : connection::ReturnWatcher {
  Books(std::shared_ptr<Client> owner, DeviceIndex on)
      : client(std::move(owner)), device(on), known_to(client->attachment()->client_id()) {}

  ChargeId Id() {
    const std::lock_guard lock(mutex);
    return id;
  }

  absl::Status SendShrink(ChargeId charge, Bytes by, std::optional<Bytes> slack) const {
    v1::ShrinkRequest request;
    request.set_reservation_id(Raw(charge));
    request.set_size_bytes(by.count());
    if (slack) request.set_slack_bytes(slack->count());
    return client->attachment()->GiveBack<v1::ShrinkResponse>(request);
  }

  void OnReturn() override {
    const uint64_t present = client->attachment()->client_id();
    if (present != known_to && Renew(Instant()).ok()) known_to = present;
  }

  // Makes the reservation again, if the daemon does not know it.
  absl::Status Renew(Instant return_by) {
    const std::lock_guard one_at_a_time(renewing);
    v1::ShrinkRequest probe;
    probe.set_reservation_id(Raw(Id()));
    if (probe.reservation_id() == 0) return absl::OkStatus();
    absl::Status known =
        client->attachment()->Call<v1::ShrinkResponse>(probe, {.return_by = return_by}).status();
    if (!absl::IsNotFound(known)) return known;

    std::unique_lock lock(mutex);
    const Bytes wanted = size;
    lock.unlock();
    MB_ASSIGN_OR_RETURN(v1::Reservation made, Ask(wanted, return_by));
    if (made.id() == 0) {
      MB_ASSIGN_OR_RETURN(made, Ask(Bytes(), return_by));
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
    return excess.zero() ? absl::OkStatus() : SendShrink(fresh, excess, std::nullopt);
  }

  // A new reservation, without a wait or the failure callback. It has no id if it was refused.
  absl::StatusOr<v1::Reservation> Ask(Bytes wanted, Instant return_by) const {
    GrowthRequest request(*client, device);
    request.wire.set_size_bytes(wanted.count());
    request.wire.set_empty(wanted.zero());
    Attempt attempt{.request_id = connection::NewRequestId(), .return_by = return_by};
    MB_RETURN_IF_ERROR(request.Try(attempt).status());
    return request.response.reservation();
  }

  const std::shared_ptr<Client> client;
  const DeviceIndex device;
  uint64_t known_to;  // The client that was last seen to have it. Only for OnReturn.
  // Recursive, because an interrupt check may call the library. No free takes it.
  std::recursive_mutex renewing;
  std::mutex mutex;
  ChargeId id{};  // Zero before it is made and after its release.
  Bytes size;
  Bytes uncharged;  // The part of `size` that only a former daemon knew of.
};

Reservation::Reservation(std::shared_ptr<Client> client, DeviceIndex device)
    : books_(std::make_shared<Books>(std::move(client), device)) {
  books_->client->attachment()->Watch(books_);
}

absl::Status Reservation::MakeEmpty() {
  GrowthRequest request(*books_->client, books_->device);
  request.wire.set_empty(true);
  MB_RETURN_IF_ERROR(RunAttempts(*books_->client, books_->device, Duration(), request));
  const std::lock_guard lock(books_->mutex);
  books_->id = ChargeId{request.response.reservation().id()};
  return absl::OkStatus();
}

absl::StatusOr<Bytes> Reservation::Grow(Bytes by, Duration wait, Bytes preferred,
                                        std::optional<Bytes> slack, bool driver_refused) {
  if (by.zero()) return absl::InvalidArgumentError("the size to reserve must be above 0 bytes");
  GrowthRequest request(*books_->client, books_->device);
  request.wire.set_size_bytes(by.count());
  request.wire.set_preferred_bytes(preferred.count());
  request.wire.set_driver_refused(driver_refused);
  if (slack) request.wire.set_slack_bytes(slack->count());
  for (const Instant deadline = After(SystemClock().Now(), wait);;) {
    request.wire.set_reservation_id(Raw(id()));
    const absl::Status status = RunAttempts(*books_->client, books_->device, wait, request);
    if (status.ok()) break;
    if (!absl::IsNotFound(status)) return status;
    MB_RETURN_IF_ERROR(books_->Renew(connection::Patience::ReturnBy(deadline)));
    if (Raw(id()) == request.wire.reservation_id()) return status;
    if (deadline != kNever) wait = std::max(deadline - SystemClock().Now(), Duration());
  }
  if (!request.response.has_reservation()) {
    return absl::InternalError("the daemon's answer is neither a reservation nor a refusal");
  }
  const ChargeId grown{request.response.reservation().id()};
  // An older daemon adds just what was asked for, and does not say so.
  const Bytes added = std::max(by, Bytes(request.response.reservation().added_bytes()));
  const std::lock_guard lock(books_->mutex);
  if (books_->id == ChargeId{}) books_->id = grown;
  books_->size += added;
  if (books_->id != grown) books_->uncharged += added;
  return added;
}

absl::Status Reservation::Shrink(Bytes by, std::optional<Bytes> slack) {
  std::unique_lock lock(books_->mutex);
  const ChargeId charge = books_->id;
  if (by > books_->size) {
    return absl::InvalidArgumentError(
        absl::StrFormat("reservation %d has %s, so it cannot shrink by %s", Raw(charge),
                        FormatBytes(books_->size), FormatBytes(by)));
  }
  const Bytes charged = by - books_->uncharged;
  books_->uncharged -= by - charged;
  books_->size -= by;
  lock.unlock();
  absl::Status status = books_->SendShrink(charge, charged, slack);
  books_->client->holdings().CountFreed(books_->device, by);
  return status;
}

absl::Status Reservation::Release() {
  std::unique_lock lock(books_->mutex);
  const heap::Segment charge{.id = std::exchange(books_->id, {}), .size = books_->size};
  lock.unlock();
  return books_->client->Release(books_->device, {charge}, /*finished=*/true);
}

ChargeId Reservation::id() const { return books_->Id(); }

Bytes Reservation::size() const {
  const std::lock_guard lock(books_->mutex);
  return books_->size;
}

}  // namespace mb::memory
