#include "client/connection/client_attachment.h"

#include <sys/auxv.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <span>

#include "common/base/job_name.h"
#include "common/base/text.h"
#include "proto/protocols.h"

namespace mb::connection {
namespace {

// How long a client waits for the maker of its forgotten job to make it again.
constexpr std::chrono::seconds kJobReturnWait{2};

// FNV-1a, which every copy of the library computes alike. The bytes seed the stack protector, so
// the daemon gets only a digest that is half their size.
uint64_t ImageId() {
  const auto* random = reinterpret_cast<const unsigned char*>(getauxval(AT_RANDOM));
  if (random == nullptr) return 0;
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : std::span(random, 16)) hash = (hash ^ byte) * 0x100000001b3;
  return hash | 1U;
}

absl::Status CheckDaemonsProtocols(const v1::AttachResponse& attached) {
  return CheckProtocols(OwnProtocols(), attached.protocols(), Printable(attached.daemon_version()));
}

}  // namespace

uint64_t NewRequestId() {
  static std::atomic<uint64_t> last = Duration(SystemClock().Now().time_since_epoch()).count();
  return ++last;
}

void DeviceOrder::Update(const v1::AttachResponse& first, const v1::AttachResponse& latest) {
  const std::lock_guard lock(mutex_);
  own_.clear();
  for (const v1::Device& device : latest.devices()) {
    const auto found =
        std::find_if(first.devices().begin(), first.devices().end(),
                     [&](const v1::Device& known) { return known.uuid() == device.uuid(); });
    own_.push_back(found - first.devices().begin());
  }
}

DeviceIndex DeviceOrder::Own(DeviceIndex daemons) const {
  const std::lock_guard lock(mutex_);
  return daemons < own_.size() ? own_[daemons] : std::numeric_limits<DeviceIndex>::max();
}

absl::StatusOr<std::shared_ptr<ClientAttachment>> ClientAttachment::Create(
    std::shared_ptr<Connection> connection, v1::AttachRequest request) {
  request.set_image_id(ImageId());
  request.set_request_id(NewRequestId());
  *request.mutable_protocols() = OwnProtocols();
  v1::AttachResponse attached;
  MB_RETURN_IF_ERROR(connection->Call(request, attached));
  auto made = std::make_shared<ClientAttachment>(std::move(connection), std::move(request),
                                                 std::move(attached));
  MB_RETURN_IF_ERROR(CheckDaemonsProtocols(made->attach_response()));
  made->connection_->AddObserver(made);
  return made;
}

ClientAttachment::ClientAttachment(std::shared_ptr<Connection> connection,
                                   v1::AttachRequest request, v1::AttachResponse attached)
    : connection_(std::move(connection)),
      request_(std::move(request)),
      attach_response_(std::move(attached)),
      client_id_(attach_response_.client_id()),
      domain_(attach_response_.domain()),
      timers_(attach_response_.timers()) {
  order_->Update(attach_response_, attach_response_);
}

ClientAttachment::~ClientAttachment() {
  GiveBack<v1::DetachResponse>(v1::DetachRequest()).IgnoreError();
}

uint64_t ClientAttachment::MillisUntil(Instant deadline) {
  const Instant now = SystemClock().Now();
  if (deadline <= now) return 0;
  return std::chrono::floor<std::chrono::milliseconds>(deadline - now).count() + 1;
}

void ClientAttachment::Undo(uint64_t request_id) {
  v1::FreeRequest undo;
  undo.set_undo_request_id(request_id);
  GiveBack<v1::FreeResponse>(undo).IgnoreError();
}

absl::Status ClientAttachment::Free(v1::FreeRequest request) {
  SetIds(request);
  return connection_->SendOrQueue([request](Connection::Sender send_one) {
    v1::FreeResponse response;
    if (absl::Status status = send_one(request, response); !absl::IsNotFound(status)) return status;
    if (request.ids_size() == 1) return absl::OkStatus();
    // One unknown id has made the daemon refuse them all.
    v1::FreeRequest one = request;
    one.set_request_id(0);
    for (const uint64_t id : request.ids()) {
      one.clear_ids();
      one.add_ids(id);
      if (absl::Status status = send_one(one, response); Undelivered(status)) return status;
    }
    return absl::OkStatus();
  });
}

std::string ClientAttachment::domain() const {
  const std::lock_guard lock(mutex_);
  return domain_;
}

v1::Timers ClientAttachment::timers() const {
  const std::lock_guard lock(mutex_);
  return timers_;
}

absl::Status ClientAttachment::WithClientId(const RetryPolicy& policy,
                                            absl::FunctionRef<absl::Status(uint64_t)> send) {
  if (mismatched_) MB_RETURN_IF_ERROR(Reattach(policy.reconnect_by));
  while (true) {
    const uint64_t client = client_id_;
    absl::Status status = send(client);
    if (!absl::IsNotFound(status)) return status;
    MB_RETURN_IF_ERROR(Reattach(policy.reconnect_by));
    if (client_id_ == client) return status;
  }
}

void ClientAttachment::OnReconnected() {
  // After an error, the client's next call tries again and tells why.
  Reattach(RetryPolicy::Default().reconnect_by).IgnoreError();
  observers_.ForEach([](ReconnectObserver& observer) { observer.OnReconnected(); });
}

// Threads may do this at once, since the request id makes them all get the same client.
absl::Status ClientAttachment::Reattach(Instant reconnect_by) {
  const RetryPolicy policy{.reconnect_by = reconnect_by};
  v1::AttachRequest request = request_;
  if (request.has_job()) request.mutable_job()->set_former_name(domain());
  v1::AttachResponse attached;
  absl::Status status = connection_->Call(request, attached, policy);
  // If nobody makes the job again, the domain over it is the best that is left.
  const Instant give_up_at = SystemClock().Now() + kJobReturnWait;
  while ((absl::IsNotFound(status) || absl::IsPermissionDenied(status)) &&
         IsNamedAsJob(request.domain())) {
    if (SystemClock().Now() < give_up_at) {
      MB_RETURN_IF_ERROR(policy.SleepBeforeRetry(
          absl::UnavailableError("the daemon has restarted, and the job " +
                                 Quote(request.domain()) + " is not back yet")));
    } else {
      request.mutable_domain()->resize(request.domain().rfind('/'));
    }
    status = connection_->Call(request, attached, policy);
  }
  if (status.ok()) status = CheckDaemonsProtocols(attached);
  mismatched_ = absl::IsFailedPrecondition(status);
  MB_RETURN_IF_ERROR(status);

  const std::lock_guard lock(mutex_);
  order_->Update(attach_response_, attached);
  domain_ = attached.domain();
  timers_ = attached.timers();
  client_id_ = attached.client_id();
  return absl::OkStatus();
}

}  // namespace mb::connection
