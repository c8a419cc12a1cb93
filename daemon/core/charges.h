#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "daemon/core/reclaimer.h"
#include "daemon/core/recorder.h"
#include "daemon/core/state.h"
#include "daemon/core/stock.h"

namespace mb::core {

// The lines of the ledger: how a charge begins and ends, and the reuse holds that defer an end.
class Charges {
 public:
  // What becomes of a segment's memory when its charge ends.
  enum class Fate {
    kReusable,  // Its client has unmapped it, or died.
    kToDriver,  // Somebody may still be able to write to it.
  };

  Charges(World& world, Recorder& recorder, Stock& stock, Reclaimer& reclaimer)
      : world_(world), recorder_(recorder), stock_(stock), reclaimer_(reclaimer) {}

  // Move the ledger alone. Take() also displaces cached segments to make room.
  void Take(Stake& stake, Bytes size);
  void GiveBack(Stake& stake, Bytes size);

  // Lists a charge whose bytes were taken, or a lazy segment, which has none.
  void List(Stake& stake, ChargeId id, const Charge& charge);
  // Gives a lazy segment its memory, or adds to a reservation; the bytes were taken.
  void Fill(Stake& stake, Charge& charge, const GrantedCharge& with);

  static absl::StatusOr<Charge*> Find(Client& client, ChargeId id);
  void End(Client& client, ChargeId id, Fate fate);
  // Takes a segment off the client's books, and leaves its memory and its room to the caller.
  Charge Surrender(Client& client, ChargeId segment);
  absl::Status Shrink(Client& client, ChargeId reservation, Bytes by,
                      std::optional<Bytes> slack = std::nullopt);
  void SetSlack(Client& client, ChargeId reservation, Bytes slack);

  absl::StatusOr<HoldId> BeginHold(Client& client, DeviceIndex device);
  absl::Status EndHold(Client& client, HoldId hold);

  // Ends the client's holds, and its charges for segments that the holds of others defer.
  void EndHolds(Client& client);
  // Ends all of the client's charges, without a record for each.
  void EndAll(Client& client, Fate fate);

 private:
  Charge Extract(Client& client, ChargeId id);
  void Unlist(Stake& stake, Charge charge, Fate fate, bool may_defer);
  static void NotePeak(Stake& stake);

  World& world_;
  Recorder& recorder_;
  Stock& stock_;
  Reclaimer& reclaimer_;
};

}  // namespace mb::core
