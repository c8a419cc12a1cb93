#pragma once

#include <string>
#include <utility>

#include "daemon/base/log.h"
#include "daemon/server/rpc/call.h"
#include "daemon/state/state_store.h"

namespace mb::server {

// Answers a call that has changed `store`, once the change is on the disk.
template <typename Response>
void AnswerOnceStored(state::StateStore& store, CallPtr call, Response response) {
  store.Sync([call = std::move(call), response = std::move(response)](const absl::Status& stored) {
    if (stored.ok()) {
      call->Send(response);
      return;
    }
    const std::string text =
        "the change is in force, but would be lost in a restart: " + std::string(stored.message()) +
        "; once that is mended, the next change or reload stores it";
    LogError(text);
    call->Finish(absl::DataLossError(text));
  });
}

}  // namespace mb::server
