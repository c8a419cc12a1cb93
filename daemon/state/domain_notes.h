#pragma once

#include <string>
#include <vector>

#include "daemon/core/api/reports.h"
#include "daemon/state/config_baseline.h"
#include "daemon/state/guarantee_fit.h"

namespace mb::state {

// The remarks that a listing of domains shows for each domain: which keys were overridden at run
// time, and which settings are not in force. The messages of the same names in
// proto/membroker/v1/admin.proto document the fields.
struct DomainNotes {
  struct Override {
    std::string key;
    std::string configured;
  };
  struct DormantSetting {
    std::string key;
    std::string value;
    std::string reason;
  };

  std::vector<Override> overrides;
  std::vector<DormantSetting> dormant;
  bool former_parent = false;
};

// `stored` must have been reconciled with `baseline`.
DomainNotes NotesOn(const core::DomainInfo& domain, const ConfigBaseline& baseline,
                    const StoredDomains& stored, const DormantGuarantees& dormant);

}  // namespace mb::state
