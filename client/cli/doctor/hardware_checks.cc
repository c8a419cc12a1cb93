#include "client/cli/doctor/hardware_checks.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/cuda/hardware.h"
#include "common/cuda/uuid.h"
#include "common/os/host_memory.h"

namespace mb::cli {
namespace {

struct Gpu {
  GpuIdentity identity;
  std::optional<NvmlDevice> nvml;
  CUcomputemode mode = CU_COMPUTEMODE_DEFAULT;
};

// Those that CUDA shows to this process.
absl::StatusOr<std::vector<Gpu>> VisibleGpus() {
  MB_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  int count = 0;
  MB_RETURN_IF_ERROR(driver->Check(driver->DeviceGetCount(&count), "cuDeviceGetCount"));
  std::vector<Gpu> gpus(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    MB_RETURN_IF_ERROR(driver->Check(driver->DeviceGet(&device, ordinal), "cuDeviceGet"));
    Gpu& gpu = gpus[ordinal];
    MB_ASSIGN_OR_RETURN(gpu.identity, IdentifyGpu(*driver, device));
    gpu.nvml = NvmlDevice::Find(gpu.identity.uuid);
    MB_ASSIGN_OR_RETURN(gpu.mode, ReadComputeMode(*driver, device, gpu.nvml));
  }
  return gpus;
}

// Appends what is unusual about `gpu` to `notes`, and a remedy for each fault to `fixes`.
void DescribeGpu(const Gpu& gpu, std::vector<std::string>& notes, std::vector<std::string>& fixes) {
  const GpuIdentity& identity = gpu.identity;
  std::vector<std::string> traits;
  const bool mps = identity.through_mps || (gpu.nvml && gpu.nvml->HasMpsClients());
  if (IsMigUuid(identity.uuid)) traits.emplace_back("is a MIG instance");
  if (mps) traits.emplace_back("is shared through MPS, of which the daemon is no client");
  if (gpu.mode != CU_COMPUTEMODE_DEFAULT) {
    traits.push_back(
        absl::StrFormat("is in %s mode, so the daemon makes no context and no ipc segments on it",
                        ComputeModeName(gpu.mode)));
    // With MPS, exclusive-process is the mode that NVIDIA recommends, and clients still share.
    if (gpu.mode == CU_COMPUTEMODE_PROHIBITED || !mps) {
      fixes.push_back(absl::StrFormat(
          "%s; `sudo nvidia-smi -c DEFAULT -i %s` lets programs share it",
          gpu.mode == CU_COMPUTEMODE_PROHIBITED ? "no program can use it"
                                                : "only one process at a time can use it",
          identity.uuid));
    }
    if (!gpu.nvml && !identity.integrated) {
      fixes.emplace_back("install NVML, or the daemon cannot see memory that is used outside it");
    }
  }
  if (identity.integrated) {
    traits.emplace_back("uses the host's memory, so MemAvailable decides how much is free");
  } else if (identity.numa_node) {
    traits.push_back(absl::StrFormat("is NUMA node %d, whose page cache counts as free memory",
                                     *identity.numa_node));
    if (const absl::Status read = PageCacheOnNode(*identity.numa_node).status(); !read.ok()) {
      fixes.push_back(absl::StrCat("give the daemon /sys, or that cache counts as used (",
                                   read.message(), ")"));
    }
  }
  if (!traits.empty()) notes.push_back(identity.uuid + " " + absl::StrJoin(traits, ", and "));
}

}  // namespace

Finding CheckAllGpusServed(const std::vector<std::string>& served) {
  std::vector<std::string> present = NvmlDevice::ListUuids();
  for (const Gpu& gpu : VisibleGpus().value_or(std::vector<Gpu>())) {
    present.push_back(gpu.identity.uuid);
  }
  std::vector<std::string> missing;
  for (const std::string& uuid : present) {
    const auto same = [&uuid](const std::string& other) { return SameUuid(uuid, other); };
    if (std::ranges::none_of(served, same) && std::ranges::none_of(missing, same)) {
      missing.push_back(uuid);
    }
  }
  if (missing.empty()) return Finding::Ok("the daemon serves every GPU that this process finds");
  std::string fix =
      "unless that is intended, restart membrokerd without CUDA_VISIBLE_DEVICES; it finds devices "
      "only as it starts";
  if (std::ranges::any_of(missing, [](const std::string& uuid) { return IsMigUuid(uuid); })) {
    fix +=
        ". One daemon can serve several MIG instances only with driver 570 or later, and only one "
        "compute instance in each GPU instance; else start one for each, with "
        "CUDA_VISIBLE_DEVICES=MIG-... and a --socket of its own";
  }
  return Finding::Warning("the daemon does not serve " + absl::StrJoin(missing, ", "), fix);
}

Finding CheckGpuModes() {
  const absl::StatusOr<std::vector<Gpu>> gpus = VisibleGpus();
  if (!gpus.ok()) {
    return Finding::Failed(std::string(gpus.status().message()), "see `nvidia-smi` and `dmesg`");
  }
  std::vector<std::string> notes;
  std::vector<std::string> fixes;
  for (const Gpu& gpu : *gpus) DescribeGpu(gpu, notes, fixes);
  if (notes.empty()) return Finding::Ok("whole GPUs with their own memory, in the default mode");
  const std::string detail = absl::StrJoin(notes, "; ");
  return fixes.empty() ? Finding::Ok(detail) : Finding::Warning(detail, absl::StrJoin(fixes, "; "));
}

}  // namespace mb::cli
