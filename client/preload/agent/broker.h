#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/preload/agent/account.h"
#include "client/preload/agent/queries.h"
#include "client/preload/agent/refusals.h"
#include "membroker/client.h"

namespace mb::preload {

// This process's attachment to the daemon, with an account for each of its devices, and what the
// user is told about them. Threads: any. Ownership: never destroyed once it is made.
class Broker {
 public:
  // Attaches as the environment says, waiting for a daemon that is away. `bell` rings when Tend
  // should be called.
  static absl::StatusOr<Broker*> Attach(const Cuda& cuda, Bell& bell);

  int device_count() const { return static_cast<int>(accounts_.size()); }
  bool Knows(CUdevice device) const { return device >= 0 && device < device_count(); }
  Account& account(CUdevice device) { return *accounts_[device]; }

  // Until when a request that begins now may wait.
  Instant Deadline() const { return After(SystemClock().Now(), wait_); }

  // Adds `size` to `charge`, or returns false. `request` is the program's own figure.
  bool Take(CUdevice device, Bytes size, Bytes request, Instant deadline, Charge& charge);
  void OnAllocated(Bytes request) { refusals_.OnGranted(request); }

  // The driver had no memory for a request that the ledger had room for. Has the daemon reclaim,
  // pauses, and returns whether to try again. The request must hold no charge meanwhile.
  bool AwaitDriver(CUdevice device, Bytes request, Instant deadline);

  // `on_ask` runs in a thread of the library once the account is pressed. The daemon is answered
  // when it returns.
  absl::Status Listen(std::function<void(CUdevice)> on_ask);

  // Returns slack and says what is due. Returns when to call again.
  Instant Tend();

  // The main thread is about to exit. The requests of all others are refused if they are waiting,
  // and wait no more.
  void EndWaits() { exiting_ = true; }

  // The process is exiting: says what was held back, and returns nothing more.
  void Freeze();

 private:
  class Reservation;

  // `indexes` are the daemon's, for each of this process's devices.
  Broker(const std::vector<std::optional<uint32_t>>& indexes, Bell& bell, membroker_client* client,
         Duration wait);
  // Why the calling thread must not wait, or null.
  const char* WhyNotWait() const;
  void OnPressure(uint32_t daemon_index, Bytes wanted);
  void Refuse(CUdevice device, Bytes request, const Refusal& refusal);
  void AnnounceAbsence();
  Instant AnnounceWait(Instant since, Instant now);

  Bell& bell_;
  membroker_client* const client_;
  const Duration wait_;
  std::atomic<bool> exiting_ = false;
  std::vector<std::unique_ptr<Reservation>> reservations_;
  std::vector<std::unique_ptr<Account>> accounts_;
  std::function<void(CUdevice)> on_ask_;
  Refusals refusals_;
  std::atomic<bool> announced_;
};

}  // namespace mb::preload
