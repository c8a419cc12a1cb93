#pragma once

#include <optional>
#include <span>

#include "client/preload/agent/base/driver_api.h"
#include "client/preload/agent/memory/fingerprint.h"

namespace mb::preload {

// Runs the fingerprint kernel, under a key that is random for each process.
// Threads: one at a time, with the same context current throughout, until OnContextEnded.
class Fingerprinter {
 public:
  explicit Fingerprinter(const DriverApi& cuda) : cuda_(cuda) {}

  // Fills in the results of `jobs`. The first call loads the kernel. Returns false if that or the
  // run fails, as it may on a full device.
  bool Run(std::span<FingerprintJob> jobs, CUstream stream);
  void OnContextEnded() { loaded_ = {}; }

 private:
  struct Loaded {
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    CUdeviceptr scratch = 0;  // The jobs of one launch, and then the key.
  };

  bool Load();

  const DriverApi& cuda_;
  std::optional<FingerprintKey> key_;
  Loaded loaded_;
};

}  // namespace mb::preload
