#include "daemon/server/config/config.h"

#include <algorithm>
#include <climits>
#include <functional>
#include <limits>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/base/device_list.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/events/event_ring.h"
#include "common/os/files.h"
#include "common/os/socket_path.h"
#include "common/toml/config_value.h"
#include "daemon/server/peers/peer_identity.h"

namespace mb::server {
namespace {

using Type = ConfigValue::Type;

constexpr int64_t kFormatVersion = 1;

// Readers of one value. Their errors are not located; ReadTable() does that.

absl::StatusOr<std::string> Text(const ConfigValue& value) {
  if (value.type == Type::kString) return value.text;
  return absl::InvalidArgumentError("this must be text in quotes");
}

// For what may be given by number too: a device, a user or a group.
absl::StatusOr<std::string> NameOrNumber(const ConfigValue& value) {
  if (!value.text.empty() && value.integer >= 0) return value.text;
  return absl::InvalidArgumentError("this must be a name in quotes, or a number from 0 up");
}

template <typename Number, int64_t kLeast = std::numeric_limits<Number>::min(),
          int64_t kMost = std::numeric_limits<int32_t>::max()>
absl::StatusOr<Number> Integer(const ConfigValue& value) {
  if (value.type == Type::kInteger && value.integer >= kLeast && value.integer <= kMost) {
    return static_cast<Number>(value.integer);
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("this must be a whole number from %d to %d, without quotes", kLeast, kMost));
}

absl::StatusOr<bool> Boolean(const ConfigValue& value) {
  if (value.type == Type::kBoolean) return value.boolean;
  return absl::InvalidArgumentError("this must be true or false, without quotes");
}

absl::StatusOr<SizeSpec> Size(const ConfigValue& value) {
  if (value.type == Type::kString || value.type == Type::kInteger) {
    return ParseSizeLimit(value.text);
  }
  return absl::InvalidArgumentError("this must be a size, like \"512MiB\", \"1.5G\" or \"25%\"");
}

absl::StatusOr<Duration> PositiveDuration(const ConfigValue& value) {
  if (value.type != Type::kString) {
    return absl::InvalidArgumentError("this must be a time in quotes, like \"250ms\" or \"30s\"");
  }
  MB_ASSIGN_OR_RETURN(const Duration time, ParseDuration(value.text));
  if (time == Duration::zero()) return absl::InvalidArgumentError("this must be above zero");
  return time;
}

// One item may stand for a list of one.
absl::StatusOr<std::vector<Located<std::string>>> LocatedNames(const ConfigValue& value) {
  std::vector<Located<std::string>> names;
  for (const ConfigValue& item : value.type == Type::kList ? value.children : std::vector{value}) {
    MB_ASSIGN_OR_RETURN(std::string name, NameOrNumber(item));
    names.push_back({std::move(name), item.where});
  }
  return names;
}

// A list, or text as on the command line: "0,1". It is empty for "all".
absl::StatusOr<std::vector<Located<std::string>>> Devices(const ConfigValue& value) {
  MB_ASSIGN_OR_RETURN(const auto items, LocatedNames(value));
  std::vector<Located<std::string>> devices;
  for (const Located<std::string>& item : items) {
    MB_ASSIGN_OR_RETURN(const std::vector<std::string> names, ParseDeviceList(item.value));
    if (names.empty() && items.size() > 1) {
      return absl::InvalidArgumentError("\"all\" cannot go with other devices; leave one out");
    }
    for (const std::string& name : names) devices.push_back({name, item.where});
  }
  return devices;
}

absl::StatusOr<std::vector<std::string>> Names(const ConfigValue& value) {
  MB_ASSIGN_OR_RETURN(const auto located, LocatedNames(value));
  std::vector<std::string> names;
  for (const Located<std::string>& name : located) {
    if (name.value.find(',') != std::string::npos) {
      return absl::InvalidArgumentError("list each name by itself, as in [\"ann\", \"bob\"]");
    }
    names.push_back(name.value);
  }
  return names;
}

absl::StatusOr<gid_t> Group(const ConfigValue& value) {
  MB_ASSIGN_OR_RETURN(const std::string name, NameOrNumber(value));
  if (const std::optional<gid_t> group = FindGroup(name)) return *group;
  return absl::InvalidArgumentError("there is no such group; create it, or give its number");
}

// `words` name the values of `Enum`, which count from 1.
template <typename Enum>
absl::StatusOr<Enum> Choice(const std::string& text, const std::vector<std::string>& words) {
  const std::string word =
      absl::StrReplaceAll(absl::AsciiStrToLower(absl::StripAsciiWhitespace(text)), {{"_", "-"}});
  const auto found = std::find(words.begin(), words.end(), word);
  if (found != words.end()) return static_cast<Enum>(found - words.begin() + 1);
  return absl::InvalidArgumentError("this must be one of " + absl::StrJoin(words, ", "));
}

absl::StatusOr<DomainKind> Kind(const ConfigValue& value) {
  return Choice<DomainKind>(value.text, {"query", "cache"});
}

absl::StatusOr<core::PoolPolicy> Policy(const ConfigValue& value) {
  return Choice<core::PoolPolicy>(value.text, {"best-fit", "first-fit", "direct"});
}

// A key of a table, and what to do with its value.
struct TableKey {
  const char* name;
  std::function<absl::Status(const ConfigValue&)> read;
};

template <typename Target, typename Reader>
TableKey KeyInto(const char* name, Target& target, Reader reader) {
  return {name, [&target, reader](const ConfigValue& value) {
            MB_ASSIGN_OR_RETURN(target, reader(value));
            return absl::OkStatus();
          }};
}

const ConfigValue* Find(const ConfigValue& table, const std::string& key) {
  const auto found = std::find_if(table.children.begin(), table.children.end(),
                                  [&key](const ConfigValue& value) { return value.key == key; });
  return found == table.children.end() ? nullptr : &*found;
}

absl::Status CheckKeys(const ConfigValue& table, const std::vector<std::string>& known) {
  for (const ConfigValue& value : table.children) {
    if (std::find(known.begin(), known.end(), value.key) != known.end()) continue;
    return value.Error(absl::StrFormat("unknown key %s; the keys here are %s", Quote(value.key),
                                       absl::StrJoin(known, ", ")));
  }
  return absl::OkStatus();
}

// Reads in the order of `keys`, and calls `after` for each value.
absl::Status ReadTable(const ConfigValue& table, const std::vector<TableKey>& keys,
                       const std::function<void(const ConfigValue&)>& after = nullptr) {
  if (table.type != Type::kTable) {
    return table.Error(absl::StrFormat("this must be one table, headed [%s]", table.key));
  }
  std::vector<std::string> known(keys.size());
  std::transform(keys.begin(), keys.end(), known.begin(),
                 [](const TableKey& key) { return key.name; });
  MB_RETURN_IF_ERROR(CheckKeys(table, known));
  for (const TableKey& key : keys) {
    const ConfigValue* value = Find(table, key.name);
    if (value == nullptr) continue;
    if (const absl::Status read = key.read(*value); !read.ok()) return value->Error(read.message());
    if (after) after(*value);
  }
  return absl::OkStatus();
}

// The tables that are headed `[[key]]`.
absl::StatusOr<std::vector<ConfigValue>> Entries(const ConfigValue& root, const char* key) {
  const ConfigValue* list = Find(root, key);
  if (list == nullptr) return std::vector<ConfigValue>();
  const std::string misshapen = absl::StrFormat("each %s needs a table headed [[%s]]", key, key);
  if (list->type != Type::kList) return list->Error(misshapen);
  for (const ConfigValue& entry : list->children) {
    if (entry.type != Type::kTable) return entry.Error(misshapen);
  }
  return list->children;
}

absl::Status Require(const ConfigValue& table, const char* key) {
  if (Find(table, key) != nullptr) return absl::OkStatus();
  return table.Error(absl::StrFormat("the key '%s' is missing; add it", key));
}

absl::Status ReadDaemon(const ConfigValue& table, Config& config) {
  const auto socket = [](const ConfigValue& value) -> absl::StatusOr<std::string> {
    MB_ASSIGN_OR_RETURN(std::string path, Text(value));
    MB_RETURN_IF_ERROR(CheckSocket(path));
    return path;
  };
  const auto state_dir = [](const ConfigValue& value) -> absl::StatusOr<std::string> {
    MB_ASSIGN_OR_RETURN(std::string path, Text(value));
    MB_RETURN_IF_ERROR(CheckStateDir(path));
    return path;
  };
  const auto address = [](const ConfigValue& value) { return ParseListenAddress(value.text); };
  const auto ring = Integer<uint64_t, 1, EventRing::kMaxCapacity>;
  return ReadTable(
      table,
      {KeyInto("socket", config.socket, socket),
       KeyInto("backend", config.backend, [](const auto& v) { return ParseBackend(v.text); }),
       KeyInto("backing", config.backing, [](const auto& v) { return ParseBacking(v.text); }),
       KeyInto("metrics", config.metrics, address),
       KeyInto("state_dir", config.state_dir, state_dir),
       KeyInto("admin_group", config.admin_group, Group),
       KeyInto("failure_ring", config.failure_ring, ring),
       KeyInto("activity_ring", config.activity_ring, ring),
       KeyInto("stall_time", config.timing.stall, PositiveDuration),
       KeyInto("idle_time", config.timing.idle, PositiveDuration),
       KeyInto("log_level", config.log_level, [](const auto& v) { return ParseLogLevel(v.text); }),
       KeyInto("driver_timeout", config.driver_timeout, PositiveDuration)});
}

absl::Status ReadPerUser(const ConfigValue& table, core::PerUser& limits) {
  return ReadTable(table, {KeyInto("max", limits.max, Size),
                           KeyInto("max_guarantee", limits.max_guarantee, Size),
                           KeyInto("max_priority", limits.max_priority, Integer<int32_t>)});
}

absl::Status ReadSpill(const ConfigValue& table, SpillConfig& spill) {
  return ReadTable(table, {KeyInto("enabled", spill.enabled, Boolean),
                           KeyInto("host_budget", spill.host_budget, Size)});
}

// Adds one entry to `devices` for each device that the table names.
absl::Status ReadDevice(const ConfigValue& table, std::vector<DeviceConfig>& devices) {
  std::vector<Located<std::string>> ids;
  std::optional<SizeSpec> budget;
  MB_RETURN_IF_ERROR(
      ReadTable(table, {KeyInto("id", ids, Devices), KeyInto("budget", budget, Size)}));
  MB_RETURN_IF_ERROR(Require(table, "id"));
  if (ids.empty()) ids.push_back({"all", Find(table, "id")->where});
  for (Located<std::string>& id : ids) {
    DeviceConfig& device = devices.emplace_back(DeviceConfig{.id = std::move(id)});
    if (budget) device.budget = {*budget, Find(table, "budget")->where};
  }
  return absl::OkStatus();
}

absl::Status ReadDomain(const ConfigValue& table, DomainConfig& domain) {
  core::DomainChange change;
  // A guarantee comes after the cap, so that one which does not fit is what gets the blame.
  return ReadTable(
      table,
      {KeyInto("name", domain.name, Text), KeyInto("devices", domain.devices, Devices),
       KeyInto("kind", change.kind, Kind), KeyInto("max", change.max, Size),
       KeyInto("min", change.min, Size), KeyInto("priority", change.priority, Integer<int32_t>),
       KeyInto("users", change.users, Names), KeyInto("groups", change.groups, Names),
       KeyInto("as_default", change.as_default, Boolean), KeyInto("pool", change.pool, Policy),
       KeyInto("max_cached_bytes", change.max_cached_bytes, Size),
       KeyInto("max_cached_buffers", change.max_cached_buffers, Integer<uint64_t>),
       KeyInto("max_size_buckets", change.max_size_buckets, Integer<uint64_t>),
       KeyInto("reclaim_at", change.reclaim_at, Size)},
      [&](const ConfigValue& value) {
        // A list that is written admits only those in it, even if that is nobody.
        const auto has_names = [](const auto& list) { return list && !list->empty(); };
        const bool nobody = (change.users || change.groups) && !has_names(change.users) &&
                            !has_names(change.groups);
        change.restricted = nobody ? std::optional(true) : std::nullopt;
        domain.steps.push_back({change, value.where});
      });
}

void CollectNames(const ConfigValue* list, std::vector<Located<std::string>>& names_listed) {
  if (list == nullptr) return;
  if (const auto names = LocatedNames(*list); names.ok()) {
    names_listed.insert(names_listed.end(), names->begin(), names->end());
  }
}

absl::Status ReadListeners(const ConfigValue& root, Config& config) {
  MB_ASSIGN_OR_RETURN(const std::vector<ConfigValue> tables, Entries(root, "listener"));
  for (const ConfigValue& table : tables) {
    ListenerSpec spec;
    MB_RETURN_IF_ERROR(ReadTable(
        table, {KeyInto("domain", spec.domain, Text), KeyInto("folder", spec.folder, Text)}));
    MB_RETURN_IF_ERROR(Require(table, "domain"));
    config.listeners.push_back({spec, Find(table, "domain")->where});
  }
  return absl::OkStatus();
}

absl::Status CheckVersion(const ConfigValue& version) {
  if (version.integer == kFormatVersion) return absl::OkStatus();
  return version.Error(
      absl::StrFormat("this membrokerd reads version %d of the format; %s", kFormatVersion,
                      version.integer > kFormatVersion ? "upgrade it to read this newer file"
                                                       : "write that number"));
}

}  // namespace

absl::StatusOr<Config> LoadConfig(const std::string& path) {
  const absl::StatusOr<std::string> text = ReadFileStart(path, kMaxConfigBytes + 1);
  if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
  if (text->size() > kMaxConfigBytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is larger than %s, the most that a configuration file may be",
                        Quote(path), FormatBytes(Bytes(kMaxConfigBytes))));
  }
  return ParseConfig(*text, path);
}

absl::StatusOr<Config> ParseConfig(const std::string& text, const std::string& path) {
  MB_ASSIGN_OR_RETURN(const ConfigValue root, ParseToml(text, path));
  // First, because a newer format's keys would only be reported as unknown.
  if (const ConfigValue* version = Find(root, "version"))
    MB_RETURN_IF_ERROR(CheckVersion(*version));
  MB_RETURN_IF_ERROR(
      CheckKeys(root, {"version", "daemon", "device", "per_user", "domain", "listener", "spill"}));

  Config config;
  config.blank = root.children.empty();
  if (const ConfigValue* table = Find(root, "daemon"))
    MB_RETURN_IF_ERROR(ReadDaemon(*table, config));
  if (const ConfigValue* table = Find(root, "per_user")) {
    MB_RETURN_IF_ERROR(ReadPerUser(*table, config.per_user.emplace()));
  }
  if (const ConfigValue* table = Find(root, "spill")) {
    MB_RETURN_IF_ERROR(ReadSpill(*table, config.spill));
  }
  MB_ASSIGN_OR_RETURN(const std::vector<ConfigValue> devices, Entries(root, "device"));
  for (const ConfigValue& table : devices) {
    MB_RETURN_IF_ERROR(ReadDevice(table, config.devices));
  }
  MB_ASSIGN_OR_RETURN(const std::vector<ConfigValue> domains, Entries(root, "domain"));
  std::map<std::string, std::string> first_mention;
  for (const ConfigValue& table : domains) {
    DomainConfig& domain = config.domains.emplace_back();
    MB_RETURN_IF_ERROR(ReadDomain(table, domain));
    MB_RETURN_IF_ERROR(Require(table, "name"));
    CollectNames(Find(table, "users"), config.users);
    CollectNames(Find(table, "groups"), config.groups);
    const auto [first, is_new] = first_mention.emplace(domain.name, domain.steps.front().where);
    if (!is_new) {
      return domain.steps.front().Error(
          absl::StrFormat("duplicate domain; merge it with the first (%s)", first->second));
    }
  }
  MB_RETURN_IF_ERROR(ReadListeners(root, config));
  return config;
}

std::vector<std::string> UnknownUsersAndGroups(const Config& config) {
  std::vector<std::string> lines;
  const auto check = [&lines](const auto& names_listed, const char* kind, const auto& find) {
    std::set<std::string> seen;
    for (const Located<std::string>& name : names_listed) {
      if (!seen.insert(name.value).second || find(name.value)) continue;
      lines.push_back(absl::StrFormat(
          "%s: there is no %s %s here, so it admits nobody; correct the name, or create the %s",
          name.where, kind, Quote(name.value), kind));
    }
  };
  check(config.users, "user", FindUser);
  check(config.groups, "group", FindGroup);
  return lines;
}

absl::StatusOr<device::Backend> ParseBackend(const std::string& text) {
  return Choice<device::Backend>(text, {"cuda", "host"});
}

absl::StatusOr<LogLevel> ParseLogLevel(const std::string& text) {
  return Choice<LogLevel>(text, {"error", "warning", "info", "debug"});
}

absl::StatusOr<BackingPolicy> ParseBacking(const std::string& text) {
  return Choice<BackingPolicy>(text, {"ipc", "vmm", "auto"});
}

absl::Status CheckStateDir(const std::string& path) {
  if (!path.empty() && path.size() < PATH_MAX && path.front() != '~' &&
      path.find('\0') == std::string::npos) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError("this must be the path of a folder, like /var/lib/membroker");
}

absl::Status CheckSocket(const std::string& path) {
  if (path.empty() || path.back() == '/' || path.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError(
        absl::StrFormat("this must be the path of a file, like %s", kSystemSocket));
  }
  return CheckSocketPath(path);
}

}  // namespace mb::server
