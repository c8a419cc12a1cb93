#pragma once

#include <cstdio>
#include <exception>
#include <string>
#include <string_view>

#include "tests/support/fake_cuda.h"
#include "tests/support/gpu.h"

namespace mb::test {

// The `main` of a benchmark that needs a real GPU, unless it is given --stand-in. `measure` gets
// the GPU's name.
template <typename Measure>
int GpuBenchMain(int argc, char** argv, Measure measure) {
  const bool stand_in = argc == 2 && std::string_view(argv[1]) == "--stand-in";
  if (argc > 1 && !stand_in) {
    std::fprintf(stderr, "usage: %s [--stand-in]\n", argv[0]);
    return 2;
  }
  try {
    if (stand_in) {
      FakeCuda::ForThisProcess();
    } else if (const std::string why = Gpu::WhyNotReal(); !why.empty()) {
      std::fprintf(stderr, "this benchmark needs a GPU: %s\n", why.c_str());
      return 1;
    }
    measure(stand_in ? "the stand-in, which is no GPU" : Gpu::Get().uuid());
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

}  // namespace mb::test
