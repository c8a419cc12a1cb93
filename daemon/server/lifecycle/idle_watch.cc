#include "daemon/server/lifecycle/idle_watch.h"

#include <sys/file.h>

#include <algorithm>
#include <utility>

#include "common/os/socket_path.h"
#include "daemon/base/log.h"

namespace mb::server {

IdleWatch::IdleWatch(EventLoop& loop, std::string socket, Duration span, std::function<bool()> used,
                     std::function<void()> stop)
    : loop_(loop),
      socket_(std::move(socket)),
      span_(span),
      used_(std::move(used)),
      stop_(std::move(stop)) {
  CheckLater();
}

void IdleWatch::CheckLater() {
  const Duration pause =
      std::clamp<Duration>(span_ / 4, std::chrono::milliseconds(10), std::chrono::seconds(1));
  loop_.PostAfter(pause, [this] { Check(); });
}

void IdleWatch::Check() {
  const Instant now = SystemClock().Now();
  if (used_()) last_use_ = now;
  if (now - last_use_ < span_) return CheckLater();

  absl::StatusOr<UniqueFd> lock = OpenStartLock(socket_);
  if (lock.ok()) {
    if (flock(lock->get(), LOCK_EX | LOCK_NB) != 0) return CheckLater();
    static_cast<void>(lock->Release());
  } else {
    LogWarning(std::string(lock.status().message()));
  }
  stop_();
}

}  // namespace mb::server
