// The configuration file, from its text to a core that has its domains.

#include "daemon/server/config/core_setup.h"
#include "tests/fuzz/target.h"

namespace mb::fuzz {

void Try(std::string_view input) {
  const absl::StatusOr<server::Config> config = server::ParseConfig(std::string(input), "a.toml");
  const absl::Status status = config.ok() ? server::CheckConfigWithoutDevices(*config)  //
                                          : config.status();
  if (status.ok()) return;
  RequireClear(status);
  Require(absl::IsInvalidArgument(status) && status.message().find("a.toml") != std::string::npos,
          "an error names the file: " + status.ToString());
}

}  // namespace mb::fuzz
