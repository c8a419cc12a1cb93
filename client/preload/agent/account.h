#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "client/preload/agent/threads.h"
#include "common/base/bytes.h"
#include "common/base/clock.h"

namespace mb::preload {

struct Refusal {
  std::string message;
  bool final = false;  // Freeing and asking again cannot help.
};

struct Usage {
  Bytes limit;
  Bytes used;  // By the whole job, less slack.
};

// One reservation at the daemon. Threads: any, also while one waits in Grow.
class Ledger {
 public:
  struct Answer {
    Bytes granted;
    std::optional<Refusal> refusal;
  };

  virtual ~Ledger() = default;
  // Grants from `by` to `preferred`, and declares the excess as the slack.
  virtual Answer Grow(Bytes by, Bytes preferred, Duration wait, bool driver_refused) = 0;
  virtual void Shrink(Bytes by, Bytes slack_left) = 0;
  virtual std::optional<Usage> GetUsage() = 0;
};

class Account;

// Bytes of an account that are in use. They become slack when the charge ends.
class Charge {
 public:
  Charge() = default;
  Charge(Charge&& other) noexcept { *this = std::move(other); }
  Charge& operator=(Charge&& other) noexcept;
  ~Charge() { ShrinkTo(Bytes()); }

  Bytes size() const { return size_; }
  void ShrinkTo(Bytes size);
  // `other` is of the same account, or empty.
  void Absorb(Charge other);

 private:
  friend class Account;
  Account* account_ = nullptr;
  Bytes size_;
};

// This process's share of one device: what it uses, and the slack that it has reserved beyond that.
//
// Invariant: the reservation is never smaller than the charges.
// Threads: any. No lock that a free needs is held during a call to the daemon, and a free makes
// none: it rings `bell`, whose thread is to call Tend.
class Account {
 public:
  static constexpr Bytes kSmallestStep = MiB(64);
  static constexpr Bytes kLargestStep = MiB(512);
  // Slack goes back once nothing has been allocated or freed for this long.
  static constexpr Duration kIdle = std::chrono::milliseconds(250);

  Account(Ledger& ledger, const Clock& clock, Bell& bell)
      : ledger_(ledger), clock_(clock), bell_(bell) {}

  // Adds `size` to `charge`, waiting for it until `deadline`. `driver_refused` says that the driver
  // has just had no room for it.
  std::optional<Refusal> Take(Bytes size, Instant deadline, Charge& charge,
                              bool driver_refused = false);

  // Whether this process alone would pass its limit with `size` more, so that only it can help.
  bool Exceeds(Bytes size);

  // Tells the daemon the present slack first, so that this process's own part is exact. Without an
  // answer, it is the last known limit, if any, and this process's use.
  Usage GetUsage();

  // Returns and declares slack as is due, and says when to call again.
  Instant Tend();
  void ReturnSlack();

  // Returns the slack. Until relief, which is zero bytes, only a run of allocations keeps any.
  void Press(Bytes wanted);

  // From now on the reservation never shrinks.
  void Freeze();

  struct State {
    Bytes used;
    Bytes owed;  // What the daemon has asked for and not yet got.
    Instant last_taken;
    Instant waiting_since = kNever;
  };
  State state() const;

 private:
  friend class Charge;
  void Give(Bytes size);
  // These need the lock.
  Bytes StepAhead(Bytes size) const;
  Duration Pace() const;
  void WakeSoon(Instant now);

  void Report(Bytes keep);

  Ledger& ledger_;
  const Clock& clock_;
  Bell& bell_;

  std::mutex report_mutex_;  // Keeps declarations in order. Taken before `mutex_`.
  mutable std::mutex mutex_;
  State state_;
  Bytes slack_;
  Bytes declared_;
  Bytes limit_;  // As last read; zero before that.
  Bytes high_;   // The most that has been in use.
  Bytes run_;    // What has been taken since the last pause.
  int waiters_ = 0;
  bool pressed_ = false;
  bool frozen_ = false;
  uint64_t asks_ = 0;
  Instant last_changed_;
  Instant last_reported_;
  Instant next_tend_ = kNever;
};

}  // namespace mb::preload
