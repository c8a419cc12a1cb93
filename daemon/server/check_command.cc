#include "daemon/server/check_command.h"

#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/server/config/core_setup.h"

namespace mb::server {

absl::Status RunCheckCommand(const Flags& flags, const Config& config) {
  const absl::StatusOr<device::Devices> devices = DevicesFromFlags(flags, config);
  if (absl::IsInvalidArgument(devices.status())) return devices.status();
  MB_RETURN_IF_ERROR(devices.ok() ? CheckConfig(config, device::Describe(*devices))
                                  : CheckConfigWithoutDevices(config));
  std::cout << absl::StrFormat("%s is valid, with %d domain%s\n",
                               flags.config ? Quote(*flags.config) : "the default configuration",
                               config.domains.size(), config.domains.size() == 1 ? "" : "s");
  const auto warn = [](const std::vector<std::string>& lines) {
    for (const std::string& line : lines) std::cout << "warning: " << Printable(line) << '\n';
  };
  if (flags.config && config.blank) {
    warn(
        {"the file is empty, and a daemon whose last configuration had limits refuses it; to "
         "drop every setting, leave `version = 1` in it"});
  }
  warn(UnknownUsersAndGroups(config));
  if (devices.ok()) warn(AbsentDeviceWarnings(config, device::Describe(*devices)));
  warn(ClosedByDefaultWarnings(config));
  if (!devices.ok()) {
    std::cout << absl::StrFormat(
        "not checked: that the GPUs it names exist, that sizes fit them, and percentages against "
        "byte counts, because %s\n",
        devices.status().message());
  }
  return absl::OkStatus();
}

}  // namespace mb::server
