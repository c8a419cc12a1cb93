#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>

#include "tests/support/gpu.h"
#include "tests/support/test_daemon.h"

namespace mb::test {

// The fixture of tests/gpu. $MEMBROKER_TEST_GPU chooses how a test runs:
//   (unset)   on the real GPU, and is skipped if there is none;
//   required  on the real GPU, and fails if there is none;
//   stand-in  on FakeCuda::ForThisProcess().
// The CMake function membroker_gpu_test registers each test both unset and as stand-in.
// A fixture that overrides SetUp calls this one first, and returns unless ready().
class GpuTest : public testing::Test {
 protected:
  void SetUp() override;

  static bool ready() { return !IsSkipped() && !HasFatalFailure(); }
  static bool on_stand_in();
  // Its context is current on the test's thread.
  static const Gpu& gpu() { return Gpu::Get(); }

  // Starts a daemon on the cuda backend that has gpu() as its only device. `config` is TOML.
  TestDaemon& StartDaemon(const std::string& config = "", BackingPolicy backing = TestPolicy());
  TestDaemon& daemon() { return daemon_.value(); }

 private:
  std::optional<TestDaemon> daemon_;
};

}  // namespace mb::test
