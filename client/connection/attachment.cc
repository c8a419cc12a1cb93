#include "client/connection/attachment.h"

#include <sys/auxv.h>

#include <atomic>
#include <span>

#include "client/stream/process.h"

namespace mb::connection {
namespace {

// FNV-1a, which every copy of the library computes alike. The bytes seed the stack protector, so
// the daemon gets only a digest that is half their size.
uint64_t ImageId() {
  const auto* random = reinterpret_cast<const unsigned char*>(getauxval(AT_RANDOM));
  if (random == nullptr) return 0;
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : std::span(random, 16)) hash = (hash ^ byte) * 0x100000001b3;
  return hash | 1U;
}

}  // namespace

uint64_t NewRequestId() {
  static std::atomic<uint64_t> last = Duration(SystemClock().Now().time_since_epoch()).count();
  return ++last;
}

absl::StatusOr<std::shared_ptr<Attachment>> Attachment::Create(
    std::shared_ptr<Connection> connection, v1::AttachRequest request) {
  request.set_image_id(ImageId());
  request.set_request_id(NewRequestId());
  v1::AttachResponse facts;
  MB_RETURN_IF_ERROR(connection->Call(request, facts));
  connection->AllowDirectCalls(facts.direct_calls());
  return std::make_shared<Attachment>(std::move(connection), std::move(facts));
}

// If the daemon cannot be told, the client ends with the process.
Attachment::~Attachment() { GiveBack<v1::DetachResponse>(v1::DetachRequest()).IgnoreError(); }

uint64_t Attachment::MillisUntil(Instant deadline) {
  const Instant now = SystemClock().Now();
  if (deadline <= now) return 0;
  return std::chrono::floor<std::chrono::milliseconds>(deadline - now).count() + 1;
}

void Attachment::Undo(uint64_t request_id) {
  v1::FreeRequest undo;
  undo.set_undo_request_id(request_id);
  GiveBack<v1::FreeResponse>(undo).IgnoreError();
}

absl::Status Attachment::Deliver(Send send) {
  if (stream::ExitGuard::Exiting()) return absl::OkStatus();
  absl::Status status = SendBacklog();
  if (status.ok()) status = send();
  if (ReplyLost(status)) {
    const std::lock_guard lock(backlog_mutex_);
    backlog_.push_back(std::move(send));
  }
  return status;
}

absl::Status Attachment::SendBacklog() {
  const std::lock_guard lock(backlog_mutex_);
  for (; !backlog_.empty(); backlog_.pop_front()) {
    if (absl::Status status = backlog_.front()(); ReplyLost(status)) return status;
  }
  return absl::OkStatus();
}

}  // namespace mb::connection
