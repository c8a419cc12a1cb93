#include "client/cli/base/status_util.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/base/flags.h"

namespace mb::cli {

std::vector<const v1::DomainStatus*> InTreeOrder(const v1::DeviceStatus& status) {
  std::vector<const v1::DomainStatus*> tree;
  for (const v1::DomainStatus& domain : status.domains()) tree.push_back(&domain);
  // By name alone, "a-b" would sort between "a" and its child "a/b".
  const auto slash_first = [](char a, char b) { return (a == '/' ? 0 : a) < (b == '/' ? 0 : b); };
  std::sort(tree.begin(), tree.end(), [&](const auto* a, const auto* b) {
    return std::lexicographical_compare(a->name().begin(), a->name().end(), b->name().begin(),
                                        b->name().end(), slash_first);
  });
  return tree;
}

size_t DepthOf(const v1::DomainStatus& domain) {
  return std::count(domain.name().begin(), domain.name().end(), '/');
}

std::string WithoutProgramFolder(const std::string& command) {
  return command.substr(command.rfind('/', command.find(' ')) + 1);
}

absl::Status KeepOneDevice(const std::string& name, v1::GetStatusResponse& status) {
  for (v1::DeviceStatus& entry : *status.mutable_devices()) {
    const v1::Device& device = entry.device();
    if (name != absl::StrCat(device.index()) && !absl::EqualsIgnoreCase(name, device.uuid())) {
      continue;
    }
    v1::DeviceStatus kept = std::move(entry);
    status.clear_devices();
    *status.add_devices() = std::move(kept);
    return absl::OkStatus();
  }
  return BadValue("--device", name,
                  absl::StrCat("is not a device; give an index below ", status.devices_size(),
                               " or a UUID from `membroker status`"));
}

std::string StateMarks(const membroker::v1::ClientStatus& client) {
  return std::string(client.detached() ? "(detached) " : "") +
         (client.suspended() ? "(suspended) " : "");
}

bool HasUnmovable(const membroker::v1::DeviceStatus& device) {
  return std::any_of(device.clients().begin(), device.clients().end(),
                     [](const auto& client) { return client.unmovable_bytes() != 0; });
}

}  // namespace mb::cli
