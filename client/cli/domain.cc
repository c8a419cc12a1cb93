#include <grp.h>
#include <pwd.h>

#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/cli/admin_client.h"
#include "client/cli/commands.h"
#include "client/cli/flags.h"
#include "client/cli/json.h"
#include "client/cli/names.h"
#include "client/cli/output.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace mb::cli {
namespace {

using Settings = v1::DomainSettings;

absl::Status ReadSize(const char* flag, const Flag& text, Settings& settings,
                      v1::Size* (Settings::*field)()) {
  if (!text) return absl::OkStatus();
  MB_ASSIGN_OR_RETURN(const SizeSpec size, SizeFlag(flag, *text));
  *(settings.*field)() = ToWire(size);
  return absl::OkStatus();
}

absl::Status ReadCount(const char* flag, const Flag& text, Settings& settings,
                       void (Settings::*field)(uint64_t)) {
  if (!text) return absl::OkStatus();
  MB_ASSIGN_OR_RETURN(const uint64_t count, CountFlag(flag, *text));
  (settings.*field)(count);
  return absl::OkStatus();
}

absl::Status ReadDevices(const std::string& text, v1::DeviceList& list) {
  if (text == "all") return absl::OkStatus();
  for (const absl::string_view part : absl::StrSplit(text, ',')) {
    const absl::StatusOr<std::string> device =
        DeviceFlag("--devices", std::string(absl::StripAsciiWhitespace(part)));
    if (!device.ok()) {
      return BadValue("--devices", text, "is not a list of devices; write it like 0,1 or all");
    }
    list.add_devices(*device);
  }
  return absl::OkStatus();
}

absl::Status ReadLimits(const DomainFlags& flags, Settings& settings) {
  MB_RETURN_IF_ERROR(ReadSize("--min", flags.min, settings, &Settings::mutable_min));
  MB_RETURN_IF_ERROR(ReadSize("--max", flags.max, settings, &Settings::mutable_max));
  if (flags.priority) {
    MB_ASSIGN_OR_RETURN(const int32_t priority, IntegerFlag("--priority", *flags.priority));
    settings.set_priority(priority);
  }
  if (flags.kind) {
    MB_ASSIGN_OR_RETURN(const int kind, ChoiceFlag("--kind", *flags.kind, {"query", "cache"}));
    settings.set_kind(static_cast<v1::DomainKind>(kind));
  }
  return flags.devices ? ReadDevices(*flags.devices, *settings.mutable_devices())
                       : absl::OkStatus();
}

absl::Status ReadPool(const DomainFlags& flags, Settings& settings) {
  if (flags.pool) {
    MB_ASSIGN_OR_RETURN(const int policy,
                        ChoiceFlag("--pool", *flags.pool, {"best-fit", "first-fit", "direct"}));
    settings.set_pool(static_cast<v1::PoolPolicy>(policy));
  }
  MB_RETURN_IF_ERROR(ReadSize("--max-cached-bytes", flags.max_cached_bytes, settings,
                              &Settings::mutable_max_cached_bytes));
  MB_RETURN_IF_ERROR(ReadCount("--max-cached-buffers", flags.max_cached_buffers, settings,
                               &Settings::set_max_cached_buffers));
  MB_RETURN_IF_ERROR(ReadCount("--max-size-buckets", flags.max_size_buckets, settings,
                               &Settings::set_max_size_buckets));
  return ReadSize("--reclaim-at", flags.reclaim_at, settings, &Settings::mutable_reclaim_at);
}

absl::Status ReadAccounts(const char* flag, const Flag& text, Settings& settings,
                          v1::AccountList* (Settings::*field)()) {
  if (!text) return absl::OkStatus();
  v1::AccountList& list = *(settings.*field)();
  if (text->empty()) return absl::OkStatus();
  for (const absl::string_view part : absl::StrSplit(*text, ',')) {
    const std::string name(absl::StripAsciiWhitespace(part));
    if (name.empty() || Printable(name) != name) {
      return BadValue(flag, *text, "is not a list of names or numbers; write it like ann,1002");
    }
    list.add_names(name);
  }
  return absl::OkStatus();
}

// The daemon may see other accounts than this program does, so an unknown one is no error.
template <typename Find>
void WarnOfUnknown(const char* kind, const v1::AccountList& list, Find find) {
  for (const std::string& name : list.names()) {
    if (uint32_t number = 0; absl::SimpleAtoi(name, &number) || find(name.c_str())) continue;
    Warn(absl::StrCat("there is no ", kind, " ", Quote(name), " here; check the name"));
  }
}

std::string DomainTable(const v1::ListDomainsResponse& list) {
  Table table({{"DOMAIN"},
               {"KIND"},
               {"MIN", Table::kRight},
               {"MAX", Table::kRight},
               {"PRIORITY", Table::kRight},
               {"POOL"},
               {"STATE"},
               {"DEVICES"}});
  for (const v1::Domain& domain : list.domains()) {
    const Settings& settings = domain.settings();
    const auto& devices = settings.devices().devices();
    const SizeSpec max = settings.has_max() ? FromWire(settings.max()) : SizeSpec::Unlimited();
    table.Add({domain.name(), EnumName(settings.kind()), FromWire(settings.min()).ToString(),
               max.ToString(), absl::StrCat(settings.priority()), EnumName(settings.pool()),
               absl::StrCat(domain.frozen() ? "frozen" : "open", domain.job() ? " job" : "",
                            domain.retired() ? " retired" : ""),
               devices.empty() ? "all" : absl::StrJoin(devices, ",")});
  }
  return table.Take();
}

}  // namespace

absl::Status SetDomain(const std::string& socket, const std::string& name,
                       const DomainFlags& flags) {
  v1::SetDomainRequest request;
  MB_ASSIGN_OR_RETURN(*request.mutable_name(), DomainName(name));
  MB_RETURN_IF_ERROR(ReadLimits(flags, *request.mutable_settings()));
  MB_RETURN_IF_ERROR(ReadPool(flags, *request.mutable_settings()));
  Settings& settings = *request.mutable_settings();
  MB_RETURN_IF_ERROR(ReadAccounts("--users", flags.users, settings, &Settings::mutable_users));
  MB_RETURN_IF_ERROR(ReadAccounts("--groups", flags.groups, settings, &Settings::mutable_groups));

  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  if (flags.users || flags.groups) {
    // A daemon without listeners would ignore the lists, and leave the domain open to all.
    absl::Status known = admin->ListListeners().status();
    if (absl::IsUnimplemented(known)) return known;
  }
  WarnOfUnknown("user", settings.users(), getpwnam);
  WarnOfUnknown("group", settings.groups(), getgrnam);
  MB_ASSIGN_OR_RETURN(const v1::SetDomainResponse response, admin->SetDomain(request));
  v1::ListDomainsResponse changed;
  *changed.add_domains() = response.domain();
  return Print(DomainTable(changed));
}

absl::Status ListDomains(const std::string& socket, bool json) {
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_ASSIGN_OR_RETURN(const v1::ListDomainsResponse list, admin->ListDomains());
  return Print(json ? ToJson(list) : DomainTable(list));
}

absl::Status RemoveDomain(const std::string& socket, const std::string& name) {
  v1::RemoveDomainRequest request;
  MB_ASSIGN_OR_RETURN(*request.mutable_name(), DomainName(name));
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_RETURN_IF_ERROR(admin->RemoveDomain(request));
  return Print(absl::StrCat("removed ", Quote(name), "\n"));
}

absl::Status FreezeDomain(const std::string& socket, const std::string& name, bool frozen) {
  v1::FreezeDomainRequest request;
  MB_ASSIGN_OR_RETURN(*request.mutable_name(), DomainName(name));
  request.set_frozen(frozen);
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_RETURN_IF_ERROR(admin->FreezeDomain(request));
  return Print(frozen ? absl::StrCat("froze ", Quote(name), ": no new memory until it is thawed\n")
                      : absl::StrCat("thawed ", Quote(name), "\n"));
}

}  // namespace mb::cli
