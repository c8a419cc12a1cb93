#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "daemon/core/state.h"

// How a request that is answered at once takes effect only once.
namespace mb::core {

inline absl::Status Spent(RequestId id) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "request id %d was used before, and that request is over; use a new id", Raw(id)));
}

// Runs `change` unless the request has a receipt. Either way, returns what the change returned.
template <typename Change>
absl::StatusOr<uint64_t> Once(World& world, Client& client, RequestId id, Change change) {
  if (const Receipt* receipt = client.receipts.Find(id)) {
    if (receipt->kind != Receipt::Kind::kDone) return Spent(id);
    return receipt->subject;
  }
  MB_ASSIGN_OR_RETURN(const uint64_t subject, change());
  world.KeepReceipt(client, id, {Receipt::Kind::kDone, subject});
  return subject;
}

inline absl::StatusOr<uint64_t> NoSubject(const absl::Status& status) {
  if (!status.ok()) return status;
  return 0;
}

}  // namespace mb::core
