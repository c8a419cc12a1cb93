// `membroker status`: prints each device with its domains, clients and waiters.

#include <chrono>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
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
std::string TimeText(uint64_t millis) { return FormatDuration(std::chrono::milliseconds(millis)); }

// The program's name without its folder, and as much of its arguments as a line has room for.
std::string ShortCommand(std::string command) {
  constexpr size_t kMaxLength = 40;
  if (command.empty()) return "-";
  command = Printable(WithoutProgramFolder(command));
  if (command.size() <= kMaxLength) return command;
  size_t end = kMaxLength - 3;
  while ((static_cast<unsigned char>(command[end]) & 0xc0U) == 0x80) --end;
  return command.substr(0, end) + "...";
}

std::string DeviceSummary(const v1::DeviceStatus& status) {
  const v1::Device& device = status.device();
  std::string text = absl::StrFormat(
      "Device %d: %s (%s, %s)\n  %s total = %s held + %s cached + %s unmanaged + %s free\n"
      "  budget %s, capacity %s, %s backing, %s\n",
      device.index(), Printable(device.name()), EnumName(device.backend()),
      Printable(device.uuid()), SizeText(device.total_bytes()), SizeText(status.held_bytes()),
      SizeText(status.cached_bytes()), SizeText(status.unmanaged_bytes()),
      SizeText(status.free_bytes()), SizeText(device.budget_bytes()),
      SizeText(status.capacity_bytes()), EnumName(device.backing()),
      status.unhealthy().empty() ? "healthy" : "UNHEALTHY: " + Printable(status.unhealthy()));
  if (status.shared_bytes() != 0) {
    absl::StrAppend(&text, "  ", SizeText(status.shared_bytes()),
                    " held by shared buffers; see `membroker buffer list`\n");
  }
  if (status.spilled_bytes() != 0) {
    absl::StrAppend(&text, "  ", SizeText(status.spilled_bytes()), " spilled to the host\n");
  }
  if (status.quarantined_bytes() != 0) {
    absl::StrAppend(&text, "  ", SizeText(status.quarantined_bytes()), " quarantined\n");
  }
  return text;
}

std::string DomainStatusNotes(const v1::DomainStatus& domain) {
  std::vector<std::string> notes;
  if (domain.excess_bytes() != 0)
    notes.push_back(SizeText(domain.excess_bytes()) + " over its cap");
  if (domain.shared_bytes() != 0) notes.push_back(SizeText(domain.shared_bytes()) + " shared");
  if (domain.job() && domain.unmanaged_bytes() != 0) {
    notes.push_back(SizeText(domain.unmanaged_bytes()) + " unmanaged");
  }
  if (domain.spilled_bytes() != 0) notes.push_back(SizeText(domain.spilled_bytes()) + " spilled");
  if (domain.suspended()) notes.emplace_back("suspended");
  if (domain.frozen()) notes.emplace_back("frozen");
  if (domain.job()) notes.emplace_back("job");
  if (domain.has_peak_bytes()) notes.push_back("peak " + SizeText(domain.peak_bytes()));
  if (domain.kind() != v1::DOMAIN_KIND_QUERY) notes.push_back(EnumName(domain.kind()));
  if (domain.priority() != 0) notes.push_back(absl::StrCat("priority ", domain.priority()));
  return absl::StrJoin(notes, ", ");
}

std::string DomainTree(const v1::DeviceStatus& status) {
  Table table({{"DOMAIN"},
               {"HELD", kRight},
               {"CACHED", kRight},
               {"MIN", kRight},
               {"MAX", kRight},
               {"FREE", kRight},
               {"NOTES"}},
              kIndent);
  for (const v1::DomainStatus* domain : InTreeOrder(status)) {
    table.Add({std::string(kIndent * DepthOf(*domain), ' ') + domain->name(),
               SizeText(domain->held_bytes()), SizeText(domain->cached_bytes()),
               domain->min_bytes() == 0 ? "-" : SizeText(domain->min_bytes()),
               domain->has_max_bytes() ? SizeText(domain->max_bytes()) : "-",
               SizeText(domain->free_bytes()), DomainStatusNotes(*domain)});
  }
  return table.Take();
}

std::string ClientTable(const v1::DeviceStatus& status) {
  constexpr ptrdiff_t kSpilledColumn = 4;
  const bool spills = status.spilled_bytes() != 0;
  std::vector<Table::Column> columns = {{"PID", kRight},  {"USER"},         {"DOMAIN"},
                                        {"HELD", kRight}, {"IDLE", kRight}, {"COMMAND"}};
  if (spills) columns.insert(columns.begin() + kSpilledColumn, {"SPILLED", kRight});
  Table table(columns, kIndent);
  for (const v1::ClientStatus& client : status.clients()) {
    std::vector<std::string> row = {absl::StrCat(client.pid()),
                                    client.user(),
                                    client.domain(),
                                    SizeText(client.held_bytes()),
                                    TimeText(client.idle_ms()),
                                    StateMarks(client) + ShortCommand(client.command())};
    if (spills) row.insert(row.begin() + kSpilledColumn, SizeText(client.spilled_bytes()));
    table.Add(row);
  }
  return table.Take();
}

std::string UnmovableTable(const v1::DeviceStatus& status) {
  Table table({{"PID", kRight}, {"UNMOVABLE", kRight}, {"WHY"}}, kIndent);
  for (const v1::ClientStatus& client : status.clients()) {
    if (client.unmovable_bytes() == 0) continue;
    table.Add(
        {absl::StrCat(client.pid()), SizeText(client.unmovable_bytes()), client.why_unmovable()});
  }
  return table.Take();
}

std::string HostSummary(const v1::GetStatusResponse& status) {
  return absl::StrFormat(
      "Host: %s of the %s budget for spilled memory, of which %s is kept copies\n",
      SizeText(status.host_bytes()), SizeText(status.host_budget_bytes()),
      SizeText(status.host_kept_bytes()));
}

std::string WaiterTable(const v1::DeviceStatus& status) {
  Table table(
      {{"WAITING PID", kRight}, {"DOMAIN"}, {"WANTS", kRight}, {"WAITED", kRight}, {"REASON"}},
      kIndent);
  for (const v1::WaiterStatus& waiter : status.waiters()) {
    table.Add({absl::StrCat(waiter.pid()), waiter.domain(), SizeText(waiter.requested_bytes()),
               TimeText(waiter.waited_ms()),
               EnumName(waiter.reason()) + (waiter.restore() ? " (restore)" : "")});
  }
  return table.Take();
}

std::string UnmanagedTable(const v1::DeviceStatus& status) {
  Table table({{"PID", kRight}, {"UNMANAGED", kRight}, {"DOMAIN"}}, kIndent);
  for (const v1::UnmanagedUse& use : status.unmanaged()) {
    table.Add({absl::StrCat(use.pid()), SizeText(use.bytes()),
               use.domain().empty() ? "-" : use.domain()});
  }
  return table.Take();
}

}  // namespace

absl::Status ShowStatus(const std::string& socket, bool json) {
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, admin->GetStatus());
  if (json) return Print(ToJson(status));

  std::vector<std::string> sections;
  for (const v1::DeviceStatus& device : status.devices()) {
    sections.push_back(DeviceSummary(device));
    sections.push_back(DomainTree(device));
    if (!device.clients().empty()) sections.push_back(ClientTable(device));
    if (!device.waiters().empty()) sections.push_back(WaiterTable(device));
    if (HasUnmovable(device)) sections.push_back(UnmovableTable(device));
    if (!device.unmanaged().empty()) sections.push_back(UnmanagedTable(device));
  }
  if (status.host_bytes() != 0) sections.push_back(HostSummary(status));
  return Print(absl::StrJoin(sections, "\n"));
}

}  // namespace mb::cli
