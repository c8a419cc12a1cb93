#pragma once

#include "tests/support/test_daemon.h"

namespace mb::test {

// The driver's function for each step in a segment's life, as FakeCuda names them.
struct BackingCalls {
  const char* create;
  const char* share;
  const char* release;
  const char* open;
  const char* close;
};

inline BackingCalls DriverCalls(Backing backing = TestBacking()) {
  if (backing == Backing::kVmm) {
    return {"cuMemCreate", "cuMemExportToShareableHandle", "cuMemRelease", "cuMemMap",
            "cuMemUnmap"};
  }
  return {"cuMemAlloc", "cuIpcGetMemHandle", "cuMemFree", "cuIpcOpenMemHandle",
          "cuIpcCloseMemHandle"};
}

}  // namespace mb::test
