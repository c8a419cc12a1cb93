#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/domains/desired_config.h"
#include "daemon/state/stored_state.h"

// The rules by which the changes that operators make at run time, with `membroker domain`, combine
// with the configuration file.

namespace mb::state {

// Facts about the configuration file that the core's form of it lacks.
struct FileDetails {
  bool blank = false;       // There is no file, or it has no key at all.
  bool has_limits = false;  // It has a domain, a budget or a quota.
  // Each domain's devices as the file names them, so that an entry reads the same whether or not
  // its devices are there.
  std::map<std::string, std::vector<std::string>> devices;
  // One line for each [[device]] table whose device the daemon does not serve.
  std::vector<std::string> dormant_budgets;
};

// The configuration file's domains and budgets, as the base on which stored changes are laid. The
// rule is that a change holds until the configuration's own value for that key changes. The removal
// of a configured domain holds until any of its keys changes. A parent that is taken out of the
// configuration keeps its restrictions for as long as a domain below it stays.
// Threads: any; it never changes.
class ConfigBaseline {
 public:
  // `uuids` are the daemon's devices. `desired` must be valid on them by itself.
  ConfigBaseline(core::DesiredConfig desired, std::vector<std::string> uuids,
                 FileDetails file = {});

  const std::vector<std::string>& uuids() const { return uuids_; }
  const std::vector<Bytes>& budgets() const { return configured_.budgets; }
  const FileDetails& file() const { return file_; }
  // Whether the configuration has the domain, if only as a parent.
  bool Has(const std::string& name) const { return names_.contains(name); }
  // The domain's [[domain]] table, if it has one.
  std::optional<SettingValues> EntryOf(const std::string& name) const;
  // The guarantee in that entry.
  std::optional<SizeSpec> MinOf(const std::string& name) const;
  // What the configuration sets in the domain: its entry, and the quota if it is a user's own.
  std::optional<SettingValues> SettingsOf(const std::string& name) const;
  // Whether `record`, which was reconciled, is that of a parent that has left the configuration.
  bool IsFormerParent(const std::string& name, const StoredDomain& record) const;

  // Returns the part of `stored` that the rule leaves in force. It adds a record for each entry
  // with restrictions, so that they are known if the entry is taken out while the daemon is
  // stopped.
  StoredDomains Reconcile(const StoredDomains& stored) const;
  // Returns the configuration with the changes in `stored`, which must come from Reconcile().
  // Users' own domains are made on demand, so it keeps those that are `present`.
  absl::StatusOr<core::DesiredConfig> WithChanges(const StoredDomains& stored,
                                                  const std::vector<std::string>& present) const;

 private:
  bool IsUsersOwn(const std::string& name) const;
  bool HoldsUsers(const std::string& name) const;
  bool IsSameEntry(const std::optional<SettingValues>& one,
                   const std::optional<SettingValues>& other) const;

  core::DesiredConfig configured_;
  std::vector<std::string> uuids_;
  FileDetails file_;
  std::set<std::string> names_;
};

}  // namespace mb::state
