#pragma once

#include <functional>
#include <set>

#include "tests/daemon/core/shared_fixture.h"

namespace mb::core {

// Adds a journal, and restarts from it.
class RestartTest : public SharedTest {
 protected:
  RestartTest() { Begin(); }

  // Starts afresh, after a change of `settings_`.
  void Begin() {
    Start(settings_);
    node().Restart(settings_);
  }
  // Ids start from 1 again, as if the wall clock had stepped back.
  void Restart(const std::set<ChargeId>& with_descriptor = {},
               const std::function<void()>& configure = nullptr) {
    EXPECT_TRUE(node().JournalAgrees());
    node().Restart(settings_, with_descriptor, configure);
    Settle();
  }

  Settings settings_{.devices = {{"GPU-0", GiB(8), GiB(8)}, {"GPU-1", GiB(8), GiB(8)}}};
};

}  // namespace mb::core
