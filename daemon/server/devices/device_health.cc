#include "daemon/server/devices/device_health.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/text.h"

namespace mb::server {

Duration DeviceHealth::ObserveInterval(Duration timeout) {
  return std::clamp<Duration>(timeout / 10, std::chrono::milliseconds(10), std::chrono::seconds(1));
}

void DeviceHealth::Observe(const Calls& calls) {
  hang_.clear();
  for (size_t i = 0; i < calls.size(); ++i) {
    const auto [number, purpose] = calls[i];
    ObservedCall& observed = observed_[i];
    const bool lasts = purpose != nullptr && number == observed.number;
    observed = {number, lasts ? observed.taken + ObserveInterval(timeout_) : Duration()};
    if (observed.taken < timeout_ || hung()) continue;
    hang_ = absl::StrFormat("the driver hangs: a call to %s has not returned within %s", purpose,
                            FormatDuration(timeout_));
  }
}

void DeviceHealth::OnStart(const absl::Status& result) {
  started_ = result.ok();
  failure_ = started_ ? "" : absl::StrFormat("it cannot be started (%s)", result.message());
}

void DeviceHealth::OnProbe(const absl::Status& result, const std::string& remedy) {
  failure_ = result.ok() ? "" : absl::StrFormat("it is lost (%s); %s", result.message(), remedy);
}

}  // namespace mb::server
