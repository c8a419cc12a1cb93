#include "tests/support/gpu_test.h"

#include <cstdlib>

namespace mb::test {
namespace {

std::string Mode() {
  const char* mode = std::getenv("MEMBROKER_TEST_GPU");
  return mode == nullptr ? "" : mode;
}

}  // namespace

bool GpuTest::on_stand_in() { return Mode() == "stand-in"; }

void GpuTest::SetUp() {
  if (on_stand_in()) {
    FakeCuda::ForThisProcess().ClearFaults();
  } else {
    ASSERT_TRUE(Mode().empty() || Mode() == "required")
        << "MEMBROKER_TEST_GPU is '" << Mode() << "'; use 'required' or 'stand-in', or unset it";
    if (const std::string why = Gpu::WhyNotReal(); !why.empty()) {
      if (Mode() == "required") FAIL() << "This test needs a GPU: " << why;
      GTEST_SKIP() << "This test needs a GPU: " << why;
    }
  }
  gpu();
}

TestDaemon& GpuTest::StartDaemon(const std::string& config, BackingPolicy backing) {
  return daemon_.emplace(DaemonOptions{.backend = TestBackend::kCuda,
                                       .config = config,
                                       .environment = {{"CUDA_VISIBLE_DEVICES", gpu().uuid()}},
                                       .backing = backing});
}

}  // namespace mb::test
