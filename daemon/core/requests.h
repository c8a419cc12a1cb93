#pragma once

#include "daemon/core/charges.h"
#include "daemon/core/clients.h"
#include "daemon/core/grants.h"
#include "daemon/core/reissues.h"

namespace mb::core {

// A client's requests as they arrive: checks each, and makes a retry repeat the first answer.
class Requests {
 public:
  Requests(World& world, Recorder& recorder, Charges& charges, Grants& grants, Clients& clients,
           Reissues& reissues, Casebook& casebook);

  // `call` gets its answer, at once or later, unless this returns an error.
  absl::Status Charge(CallId call, Client& client, ChargeRequest request);
  absl::Status Free(Client& client, const FreeRequest& request);
  absl::Status Shrink(Client& client, RequestId id, ChargeId reservation, Bytes by,
                      std::optional<Bytes> slack);
  absl::StatusOr<HoldId> BeginHold(Client& client, RequestId id, DeviceIndex device);
  absl::Status EndHold(Client& client, RequestId id, HoldId hold);
  absl::Status ReportFailure(Client& client, const FailureReport& report);

 private:
  // Returns whether the request was seen before, and is now answered or will be.
  absl::StatusOr<bool> Repeat(CallId call, Client& client, const ChargeRequest& request);
  // Answers with the `count` charges from `first` on.
  void AnswerWith(CallId call, Client& client, ChargeId first, uint32_t count);
  absl::Status Check(const Client& client, const ChargeRequest& request) const;
  absl::Status MakeLazy(CallId call, Stake& stake, const ChargeRequest& request);
  absl::Status MakeEmpty(CallId call, Stake& stake, const ChargeRequest& request);
  void End(Client& client, const std::vector<ChargeId>& ids, Charges::Fate fate);
  void Undo(Client& client, RequestId id, Charges::Fate fate);

  World& world_;
  Recorder& recorder_;
  Charges& charges_;
  Grants& grants_;
  Clients& clients_;
  Reissues& reissues_;
  Casebook& casebook_;
};

}  // namespace mb::core
