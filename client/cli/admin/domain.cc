// `membroker domain set`, `list`, `rm`, `freeze` and `thaw`.

#include <grp.h>
#include <pwd.h>

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/enum_names.h"
#include "client/cli/base/flags.h"
#include "client/cli/base/json.h"
#include "client/cli/base/output.h"
#include "client/cli/rpc/admin_client.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"

namespace mb::cli {
namespace {

using Settings = v1::DomainSettings;

absl::Status ReadSizeSetting(const char* flag, const Flag& text, Settings& settings,
                             v1::Size* (Settings::*field)()) {
  if (!text) return absl::OkStatus();
  MB_ASSIGN_OR_RETURN(const SizeSpec size, SizeFlag(flag, *text));
  *(settings.*field)() = ToWire(size);
  return absl::OkStatus();
}

absl::Status ReadCountSetting(const char* flag, const Flag& text, Settings& settings,
                              void (Settings::*field)(uint64_t)) {
  if (!text) return absl::OkStatus();
  MB_ASSIGN_OR_RETURN(const uint64_t count, CountFlag(flag, *text));
  (settings.*field)(count);
  return absl::OkStatus();
}

absl::Status ReadDevices(const std::string& text, v1::DeviceList& list) {
  MB_ASSIGN_OR_RETURN(const std::vector<std::string> devices, DeviceListFlag("--devices", text));
  for (const std::string& device : devices) list.add_devices(device);
  return absl::OkStatus();
}

absl::Status ReadLimits(const DomainFlags& flags, Settings& settings) {
  MB_RETURN_IF_ERROR(ReadSizeSetting("--min", flags.min, settings, &Settings::mutable_min));
  MB_RETURN_IF_ERROR(ReadSizeSetting("--max", flags.max, settings, &Settings::mutable_max));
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
  MB_RETURN_IF_ERROR(ReadSizeSetting("--max-cached-bytes", flags.max_cached_bytes, settings,
                                     &Settings::mutable_max_cached_bytes));
  MB_RETURN_IF_ERROR(ReadCountSetting("--max-cached-buffers", flags.max_cached_buffers, settings,
                                      &Settings::set_max_cached_buffers));
  MB_RETURN_IF_ERROR(ReadCountSetting("--max-size-buckets", flags.max_size_buckets, settings,
                                      &Settings::set_max_size_buckets));
  return ReadSizeSetting("--reclaim-at", flags.reclaim_at, settings, &Settings::mutable_reclaim_at);
}

absl::Status ReadNameList(const char* flag, const Flag& text, Settings& settings,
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

absl::Status ReadAccess(const DomainFlags& flags, Settings& settings) {
  if (flags.anyone && (flags.users || flags.groups)) {
    return absl::InvalidArgumentError("--anyone cannot go with --users or --groups; keep one");
  }
  if (flags.anyone) settings.set_anyone(true);
  if (flags.as_default && flags.not_as_default) {
    return absl::InvalidArgumentError("--as-default cannot go with --not-as-default; keep one");
  }
  if (flags.as_default || flags.not_as_default) settings.set_as_default(flags.as_default);
  MB_RETURN_IF_ERROR(ReadNameList("--users", flags.users, settings, &Settings::mutable_users));
  return ReadNameList("--groups", flags.groups, settings, &Settings::mutable_groups);
}

// Warns of each user or group in `list` that `find` does not know. It is no error, because the
// daemon may see a different user database than this program does.
template <typename Find>
void WarnOfUnknown(const char* kind, const v1::AccountList& list, Find find) {
  for (const std::string& name : list.names()) {
    if (uint32_t number = 0; absl::SimpleAtoi(name, &number) || find(name.c_str())) continue;
    Warn(absl::StrCat("there is no ", kind, " ", Quote(name), " here; check the name"));
  }
}

// The cell of the column WHO MAY JOIN. A group's name has an @ before it.
std::string WhoMayJoin(const v1::Domain& domain) {
  if (domain.admits() == v1::ADMITS_AS_PARENT) return "as parent";
  if (domain.admits() != v1::ADMITS_LISTED) return EnumName(domain.admits());
  const Settings& settings = domain.settings();
  std::vector<std::string> names(settings.users().names().begin(), settings.users().names().end());
  // A container's domain lists root by number. Any other number may be another user to the daemon.
  std::replace(names.begin(), names.end(), std::string("0"), std::string("root"));
  for (const std::string& group : settings.groups().names()) names.push_back("@" + group);
  // Only operators are told the names.
  return names.empty() ? "listed" : absl::StrJoin(names, ",");
}

std::string DomainNotes(const v1::Domain& domain) {
  std::vector<std::string> notes;
  if (domain.settings().as_default()) {
    notes.emplace_back(domain.admits() == v1::ADMITS_LISTED
                           ? "their default domain"
                           : "nobody's default domain until it lists users or groups");
  }
  for (const v1::DormantSetting& setting : domain.dormant()) {
    notes.push_back(
        absl::StrCat("dormant ", setting.key(), " ", setting.value(), " (", setting.reason(), ")"));
  }
  for (const v1::Override& entry : domain.overrides()) {
    notes.push_back(
        absl::StrCat("overrides the file's ", entry.key(),
                     entry.configured().empty() ? "" : " (" + entry.configured() + ")"));
  }
  if (domain.former_parent())
    notes.emplace_back("left the file, keeps its limits for its children");
  return absl::StrJoin(notes, "; ");
}

// Warns that only operators may join `domain`, which the user may not have intended.
void WarnOperatorsOnly(const v1::Domain& domain) {
  const std::string closed = "only operators may join " + Quote(domain.name());
  if (!domain.settings().anyone()) {
    Warn(closed + "; name others with --users or --groups, or open it with --anyone");
  } else {
    Warn(closed + ", since it would void the users' quotas; give it --users or --groups" +
         (domain.name() == "default" ? "" : ", or a --max"));
  }
}

// Connects in order to change a domain. Limits are usually meant for all users, so this says when
// the change would reach no other user.
absl::StatusOr<std::unique_ptr<AdminClient>> ConnectToChange(const std::string& socket) {
  constexpr const char* kSharedNode = "see 'Set up a shared node' in the manual";
  absl::StatusOr<std::unique_ptr<AdminClient>> admin = AdminClient::Connect(socket);
  if (!MeansOwnDaemon(socket)) return admin;
  if (absl::IsUnavailable(admin.status())) {
    return absl::UnavailableError(
        absl::StrCat("no daemon answers; start membrokerd, which must run as root or as a service "
                     "to serve all users; ",
                     kSharedNode));
  }
  if (admin.ok()) {
    Warn(absl::StrCat(
        "this goes to your own daemon, which other users do not use; to limit them too, ",
        kSharedNode));
  }
  return admin;
}

std::string DomainTable(const v1::ListDomainsResponse& list) {
  Table table({{"DOMAIN"},
               {"KIND"},
               {"MIN", Table::kRight},
               {"MAX", Table::kRight},
               {"PRIORITY", Table::kRight},
               {"POOL"},
               {"STATE"},
               {"DEVICES"},
               {"WHO MAY JOIN"},
               {"NOTES"}});
  for (const v1::Domain& domain : list.domains()) {
    const Settings& settings = domain.settings();
    const auto& devices = settings.devices().devices();
    const SizeSpec max = settings.has_max() ? FromWire(settings.max()) : SizeSpec::Unlimited();
    table.Add({domain.name(), EnumName(settings.kind()), FromWire(settings.min()).ToString(),
               max.ToString(), absl::StrCat(settings.priority()), EnumName(settings.pool()),
               absl::StrCat(domain.frozen() ? "frozen" : "active", domain.job() ? " job" : "",
                            domain.retired() ? " retired" : ""),
               devices.empty() ? "all" : absl::StrJoin(devices, ","), WhoMayJoin(domain),
               DomainNotes(domain)});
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
  MB_RETURN_IF_ERROR(ReadAccess(flags, settings));

  MB_ASSIGN_OR_RETURN(const auto admin, ConnectToChange(socket));
  WarnOfUnknown("user", settings.users(), getpwnam);
  WarnOfUnknown("group", settings.groups(), getgrnam);
  MB_ASSIGN_OR_RETURN(const v1::SetDomainResponse response, admin->SetDomain(request));
  for (const std::string& job : response.outranked_jobs()) {
    Warn(absl::StrCat("the job ", Quote(job),
                      " goes on without its guarantee, which no longer fits"));
  }
  const bool sets_access = flags.users || flags.groups || flags.anyone;
  if (response.domain().admits() == v1::ADMITS_OPERATORS && name != "users" &&
      (sets_access || flags.max || !response.created().empty())) {
    WarnOperatorsOnly(response.domain());
  }
  std::string text;
  for (const std::string& created : response.created()) {
    absl::StrAppend(&text, "created ", Quote(created), "\n");
  }
  v1::ListDomainsResponse changed;
  *changed.add_domains() = response.domain();
  return Print(text + DomainTable(changed));
}

absl::Status ListDomains(const std::string& socket, bool json) {
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_ASSIGN_OR_RETURN(const v1::ListDomainsResponse list, admin->ListDomains());
  if (json) return Print(ToJson(list));
  MB_RETURN_IF_ERROR(Print(DomainTable(list)));
  for (const std::string& name : list.removed()) {
    Warn(absl::StrCat(Quote(name),
                      " is in the configuration, but was removed; `membroker domain set ", name,
                      "` brings it back"));
  }
  return absl::OkStatus();
}

absl::Status RemoveDomain(const std::string& socket, const std::string& name) {
  v1::RemoveDomainRequest request;
  MB_ASSIGN_OR_RETURN(*request.mutable_name(), DomainName(name));
  MB_ASSIGN_OR_RETURN(const auto admin, ConnectToChange(socket));
  MB_RETURN_IF_ERROR(admin->RemoveDomain(request));
  return Print(absl::StrCat("removed ", Quote(name), "\n"));
}

absl::Status FreezeDomain(const std::string& socket, const std::string& name, bool frozen) {
  v1::FreezeDomainRequest request;
  MB_ASSIGN_OR_RETURN(*request.mutable_name(), DomainName(name));
  request.set_frozen(frozen);
  MB_ASSIGN_OR_RETURN(const auto admin, ConnectToChange(socket));
  MB_RETURN_IF_ERROR(admin->FreezeDomain(request));
  return Print(frozen ? absl::StrCat("froze ", Quote(name), ": no new memory until it is thawed\n")
                      : absl::StrCat("thawed ", Quote(name), "\n"));
}

}  // namespace mb::cli
