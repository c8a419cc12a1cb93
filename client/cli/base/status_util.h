#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "membroker/v1/admin.pb.h"
#include "proto/convert.h"

// What the commands that show a daemon's status share.
namespace mb::cli {

// Each domain before its children. The pointers are into `status`.
std::vector<const v1::DomainStatus*> InTreeOrder(const v1::DeviceStatus& status);

// Its number of ancestors.
size_t DepthOf(const v1::DomainStatus& domain);

// A command line without its program's folder.
std::string WithoutProgramFolder(const std::string& command);

// Drops every device but the one with this index or UUID. The error lists those there are.
absl::Status KeepOneDevice(const std::string& name, v1::GetStatusResponse& status);

}  // namespace mb::cli
