#pragma once

#include "client/cli/base/commands.h"

namespace mb::cli {

struct ReplayFlags {
  Flag domain;
  Flag device;
  Flag repeat;
  bool json = false;
};

absl::Status Replay(const std::string& socket, const std::string& path, const ReplayFlags& flags);

}  // namespace mb::cli
