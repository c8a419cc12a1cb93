#include "common/base/device_list.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/base/text.h"

namespace mb {

bool MeansAllDevices(const std::string& text) {
  return absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(text), "all");
}

absl::StatusOr<std::vector<std::string>> ParseDeviceList(const std::string& text) {
  std::vector<std::string> devices;
  if (MeansAllDevices(text)) return devices;
  for (const absl::string_view part : absl::StrSplit(text, ',')) {
    const std::string device(absl::StripAsciiWhitespace(part));
    if (device.empty() || device.front() == '-' || MeansAllDevices(device)) {
      return absl::InvalidArgumentError(Quote(text) +
                                        " is not a list of devices; write it like 0,1 or all");
    }
    devices.push_back(Printable(device));
  }
  return devices;
}

}  // namespace mb
