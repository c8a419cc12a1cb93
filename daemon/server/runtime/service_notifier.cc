#include "daemon/server/runtime/service_notifier.h"

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "daemon/base/log.h"
#include "daemon/server/runtime/systemd.h"

namespace mb::server {

void ServiceNotifier::OnReady(const std::string& socket) {
  serving_ = "Serving " + Printable(socket);
  Notify("READY=1\nSTATUS=" + serving_);
  if (const std::optional<Duration> limit = systemd::WatchdogTime()) PingWatchdogEvery(*limit / 4);
}

void ServiceNotifier::OnReloading() const {
  const auto now =
      std::chrono::duration_cast<std::chrono::microseconds>(SystemClock().Now().time_since_epoch());
  Notify(absl::StrCat("RELOADING=1\nMONOTONIC_USEC=", now.count()));
}

void ServiceNotifier::OnReloaded(const absl::Status& outcome) const {
  const std::string failure =
      "; the last reload failed: " + Printable(std::string(outcome.message()));
  Notify(absl::StrCat("READY=1\nSTATUS=", serving_, outcome.ok() ? "" : failure.substr(0, 2000)));
}

void ServiceNotifier::OnStopping() {
  Notify("STOPPING=1");
  stopping_ = true;
}

void ServiceNotifier::Notify(const std::string& message) const {
  const absl::Status told = stopping_ ? absl::OkStatus() : systemd::Notify(message);
  if (!told.ok()) LogWarning(std::string(told.message()));
}

void ServiceNotifier::PingWatchdogEvery(Duration interval) {
  loop_.PostAfter(interval, [this, interval] {
    Notify("WATCHDOG=1");
    PingWatchdogEvery(interval);
  });
}

}  // namespace mb::server
