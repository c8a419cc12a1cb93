#pragma once

#include <deque>
#include <string>
#include <vector>

#include "daemon/core/recorder.h"
#include "daemon/core/shelf.h"
#include "daemon/core/state.h"

namespace mb::core {

// Memory that waiters lack under one limit.
struct Demand {
  Account* limit = nullptr;
  Bytes shortfall;
  // The part that waiters lack outright. Memory in use is not asked for on account of a peak alone.
  Bytes urgent;
  // The smallest shortfall of one waiter that the ledger holds back; unlimited if there is none.
  Bytes least = Bytes::Unlimited();
};

// One ask and what came of it, for explanations.
struct AskRecord {
  AskId id{};
  uint32_t pid = 0;
  std::string domain;
  PressureKind kind = PressureKind::kIdle;
  Bytes asked;
  Bytes given;
  bool answered = false;
  Instant at{};
};

// The reclaim ladder above the daemon's pools: clients' idle memory, then the unopened buffers of
// cache domains, then clients' pressure callbacks.
// It asks as few as could cover a shortfall, lowest priority and longest idle first, and asks the
// next as soon as one answers short or stays silent. One that had too little idle memory goes on
// owing the rest, so nothing has to poll it.
class Reclaimer {
 public:
  Reclaimer(World& world, Recorder& recorder, Shelf& shelf);

  // `demands` are all of the device's; none means that the shortage is over. The accounts on the
  // waiters' paths must carry the mark of `pass`. Returns whether it made room by evicting.
  bool Pursue(DeviceIndex device, const std::vector<Demand>& demands, uint64_t pass);
  // Whether a client below `limit` was asked, and may yet give.
  bool Pending(DeviceIndex device, const Account& limit) const;
  bool Active(DeviceIndex device) const { return !devices_[device].pressed.empty(); }

  void SetOffer(Client& client, Offer offer);
  void OnAnswer(Client& client, AskId ask);
  // A new waiter's own idle memory is always worth asking for, and so is its domain's. So is a
  // callback that answered short a while ago.
  void OnWaiter(Stake& stake);
  void OnCharged(Stake& stake);
  // Returns whether the memory was owed, and so is no sign that the client is busy.
  bool OnCredited(Stake& stake, Bytes size);
  // Guarantees changed, so anyone may have something to give.
  void OnLimitsChanged();
  void Forget(Stake& stake);

  Instant NextTick() const;
  void OnTick();

  // The asks of the present shortage, oldest first.
  const std::deque<AskRecord>& asks(DeviceIndex device) const { return devices_[device].log; }

 private:
  struct Open {
    Stake* stake;
    PressureKind kind;
  };
  struct Shortage {
    std::vector<Open> open;  // Asks that are recent enough to wait for, oldest first.
    std::vector<Stake*> pressed;
    std::deque<AskRecord> log;
    Instant next_renewal{};  // Of the callbacks that answered short.
  };

  // Whether evicting `victims` could end a wait, by itself or with what callbacks give.
  static bool WorthEvicting(const Shelf::Victims& victims, const Demand& demand, uint64_t pass);
  void AskUntilCovered(Account& limit, Bytes shortfall, PressureKind kind, uint64_t pass);
  void Ask(Stake& stake, PressureKind kind, Bytes size);
  // Ends the wait for an ask, and what it promised.
  void Close(Stake& stake, PressureKind kind, Debt::State state);
  void Relieve(DeviceIndex device);
  AskRecord* RecordOf(const Stake& stake, const Debt& debt);

  World& world_;
  Recorder& recorder_;
  Shelf& shelf_;
  std::vector<Shortage> devices_;
};

}  // namespace mb::core
