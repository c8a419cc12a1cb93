// `membroker status`: prints each device with its holders, waiters and domains.

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/admin/holder_table.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/enum_names.h"
#include "client/cli/base/json.h"
#include "client/cli/base/output.h"
#include "client/cli/base/status_util.h"
#include "client/cli/rpc/admin_client.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::cli {
namespace {

constexpr size_t kIndent = 2;
constexpr auto kRight = Table::kRight;

std::string SizeText(uint64_t bytes) { return FormatBytes(Bytes(bytes)); }

size_t OutputWidth() {
  constexpr size_t kUnlessTerminal = 120;
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col != 0 ? size.ws_col
                                                                          : kUnlessTerminal;
}

std::string DeviceTitle(const v1::Device& device) {
  return absl::StrFormat("Device %d: %s (%s, %s)", device.index(), Printable(device.name()),
                         EnumName(device.backend()), Printable(device.uuid()));
}

std::string DeviceSummary(const v1::DeviceStatus& status) {
  const v1::Device& device = status.device();
  std::string text = absl::StrFormat(
      "%s\n  %s total = %s held%s + %s unmanaged + %s free\n"
      "  budget %s, capacity %s, %s backing, %s\n",
      DeviceTitle(device), SizeText(device.total_bytes()), SizeText(status.held_bytes()),
      status.cached_bytes() == 0 ? "" : " + " + SizeText(status.cached_bytes()) + " pooled",
      SizeText(status.unmanaged_bytes()), SizeText(status.free_bytes()),
      SizeText(device.budget_bytes()), SizeText(status.capacity_bytes()),
      EnumName(device.backing()),
      status.unhealthy().empty() ? "healthy" : "UNHEALTHY: " + Printable(status.unhealthy()));
  if (status.unused_bytes() != 0) {
    absl::StrAppend(&text, "  ", SizeText(status.unused_bytes()),
                    " of what is held is idle in programs' caches\n");
  }
  if (status.shared_bytes() != 0) {
    absl::StrAppend(&text, "  ", SizeText(status.shared_bytes()),
                    " held by shared buffers; see `membroker buffer list`\n");
  }
  if (status.spilled_bytes() != 0) {
    absl::StrAppend(&text, "  ", SizeText(status.spilled_bytes()), " spilled to the host\n");
  }
  if (status.quarantined_bytes() != 0) {
    absl::StrAppend(&text, "  ", SizeText(status.quarantined_bytes()),
                    " quarantined, because the driver failed to release it\n");
  }
  return text;
}

std::string DomainStatusNotes(const v1::DomainStatus& domain) {
  std::vector<std::string> notes;
  if (domain.excess_bytes() != 0)
    notes.push_back(SizeText(domain.excess_bytes()) + " over its max");
  if (domain.shared_bytes() != 0) notes.push_back(SizeText(domain.shared_bytes()) + " shared");
  if (domain.spilled_bytes() != 0) notes.push_back(SizeText(domain.spilled_bytes()) + " spilled");
  if (domain.frozen()) notes.emplace_back("frozen");
  if (domain.kind() != v1::DOMAIN_KIND_QUERY) notes.push_back("kind " + EnumName(domain.kind()));
  if (domain.priority() != 0) notes.push_back(absl::StrCat("priority ", domain.priority()));
  return absl::StrJoin(notes, ", ");
}

std::string DomainTree(const v1::DeviceStatus& status) {
  Table table({{"DOMAIN"},
               {"HELD", kRight},
               {"POOLED", kRight},
               {"MIN", kRight},
               {"MAX", kRight},
               {"ROOM", kRight},
               {"NOTES"}},
              kIndent);
  for (const v1::DomainStatus* domain : DomainsWithoutJobs(status)) {
    table.Add({std::string(kIndent * DepthOf(*domain), ' ') + domain->name(),
               SizeText(domain->held_bytes()), SizeText(domain->cached_bytes()),
               domain->min_bytes() == 0 ? "-" : SizeText(domain->min_bytes()),
               domain->has_max_bytes() ? SizeText(domain->max_bytes()) : "-",
               SizeText(domain->free_bytes()), DomainStatusNotes(*domain)});
  }
  return table.Take();
}

// Empty unless memory is short. Until then it does not matter what could be spilled.
std::string UnmovableTable(const v1::DeviceStatus& status, const JobNames& names) {
  if (status.waiters().empty() && status.spilled_bytes() == 0) return "";
  Table table({{"UNMOVABLE"}, {"PID", kRight}, {"SIZE", kRight}, {"WHY"}}, kIndent);
  bool any = false;
  for (const v1::ClientStatus& client : status.clients()) {
    // Nearly every process has a few small allocations that cannot move.
    if (client.unmovable_bytes() <= client.held_bytes() / 10) continue;
    table.Add({names.Of(client.domain()), absl::StrCat(client.pid()),
               BriefSize(client.unmovable_bytes()), client.why_unmovable()});
    any = true;
  }
  return any ? table.Take() : "";
}

std::string HostSummary(const v1::GetStatusResponse& status) {
  return absl::StrFormat(
      "Host: %s of the %s budget for spilling is taken, %s of it by copies of restored memory\n",
      SizeText(status.host_bytes()), SizeText(status.host_budget_bytes()),
      SizeText(status.host_kept_bytes()));
}

std::string WaiterTable(const v1::DeviceStatus& status, const JobNames& names) {
  Table table(
      {{"WAITING"}, {"USER"}, {"PID", kRight}, {"WANTS", kRight}, {"WAITED", kRight}, {"FOR"}},
      kIndent);
  for (const v1::WaiterStatus& waiter : status.waiters()) {
    table.Add({names.Of(waiter.domain()), waiter.user(), absl::StrCat(waiter.pid()),
               BriefSize(waiter.requested_bytes()), BriefTime(waiter.waited_ms()),
               waiter.waits_for() + (waiter.restore() ? " (restore)" : "")});
  }
  return table.Take();
}

// The processes that are no clients. Empty if there are none.
std::string UnmanagedTable(const v1::DeviceStatus& status, const JobNames& names,
                           uint32_t daemon_pid) {
  std::set<uint32_t> clients;
  for (const v1::ClientStatus& client : status.clients()) clients.insert(client.pid());
  Table table({{"PID", kRight}, {"UNMANAGED", kRight}, {"STARTED IN"}}, kIndent);
  bool any = false;
  for (const v1::UnmanagedUse& use : status.unmanaged()) {
    if (clients.contains(use.pid())) continue;
    const std::string outside = use.pid() == daemon_pid ? "- (the daemon's context)" : "-";
    table.Add({absl::StrCat(use.pid()), BriefSize(use.bytes()),
               use.domain().empty() ? outside : names.Of(use.domain())});
    any = true;
  }
  return any ? table.Take() : "";
}

// Whether the device is healthy, and nobody has, awaits or has been promised any of its memory.
bool IsUnused(const v1::DeviceStatus& status) {
  const auto has_claim = [](const v1::DomainStatus& domain) {
    return domain.job() && domain.claim_bytes() != 0;
  };
  return status.unhealthy().empty() && status.waiters().empty() && status.unmanaged().empty() &&
         status.held_bytes() + status.cached_bytes() + status.spilled_bytes() +
                 status.lent_bytes() + status.quarantined_bytes() ==
             0 &&
         std::ranges::none_of(status.domains(), has_claim);
}

}  // namespace

absl::Status ShowStatus(const std::string& socket, bool json) {
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, admin->GetStatus());
  if (json) return Print(ToJson(status));

  const JobNames names(status);
  std::vector<std::string> sections;
  // The first device is always shown in full, so that the domains are. A client that has no memory
  // yet is listed on each device that it may use, and once is enough.
  std::set<uint32_t> shown;
  std::string unused;
  for (const v1::DeviceStatus& device : status.devices()) {
    const std::vector<HolderRow> holders = ListHolders(status, device);
    const size_t shown_before = shown.size();
    for (const HolderRow& holder : holders) shown.insert(holder.pid);
    if (!sections.empty() && shown.size() == shown_before && IsUnused(device)) {
      absl::StrAppend(&unused, DeviceTitle(device.device()), ": unused, capacity ",
                      SizeText(device.capacity_bytes()), "\n");
      continue;
    }
    sections.push_back(DeviceSummary(device));
    if (!holders.empty()) sections.push_back(HolderTable(holders, kIndent, OutputWidth()));
    if (!device.waiters().empty()) sections.push_back(WaiterTable(device, names));
    sections.push_back(UnmovableTable(device, names));
    sections.push_back(UnmanagedTable(device, names, status.daemon_pid()));
    sections.push_back(DomainTree(device));
  }
  sections.push_back(unused);
  std::erase(sections, "");
  if (status.host_bytes() != 0) sections.push_back(HostSummary(status));
  return Print(absl::StrJoin(sections, "\n"));
}

}  // namespace mb::cli
