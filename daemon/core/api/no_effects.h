#pragma once

#include <vector>

#include "daemon/core/api/effects.h"

namespace mb::core {

// Effects that do nothing. They are for a Broker that only tries out a configuration, and so never
// has a client or a segment.
class NoEffects final : public Effects {
 public:
  void Reply(CallId /*call*/, Answer /*answer*/) override {}
  void Record(RingKind /*ring*/, const Event& /*event*/) override {}
  void Notify(ClientId /*client*/, const Notice& /*notice*/) override {}
  void Create(DeviceIndex /*device*/, OrderId /*order*/,
              const std::vector<NewSegment>& /*segments*/, Backing /*backing*/) override {}
  void Release(DeviceIndex /*device*/, ChargeId /*key*/) override {}
  void Sample(DeviceIndex /*device*/) override {}
};

}  // namespace mb::core
