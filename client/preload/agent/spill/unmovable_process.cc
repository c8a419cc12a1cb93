#include "client/preload/agent/spill/unmovable_process.h"

#include <link.h>
#include <unistd.h>

#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/bytes.h"
#include "common/os/files.h"

namespace mb::preload {
namespace {

constexpr int kOldestDriver = 12050;  // It has cuCtxRecordEvent.

// Devices through which hardware or another driver reaches GPU memory.
constexpr std::array<std::pair<std::string_view, const char*>, 6> kDirectDevices = {{
    {"/dev/infiniband/", "it uses RDMA"},
    {"/dev/cxi", "it uses RDMA"},
    {"/dev/nvidia-fs", "it uses GPUDirect Storage"},
    {"/dev/gdrdrv", "it uses GDRCopy"},
    {"/dev/nvidia-caps-imex-channels/", "it shares memory across nodes"},
    {"/dev/xpmem", "it uses XPMEM"},
}};

std::string FindDirectDevice() {
  for (const std::string& descriptor : ListFolder("/proc/self/fd")) {
    std::array<char, 64> path{};
    if (readlink(("/proc/self/fd/" + descriptor).c_str(), path.data(), path.size() - 1) < 0)
      continue;
    for (const auto& [start, reason] : kDirectDevices) {
      if (std::string_view(path.data()).starts_with(start)) return reason;
    }
  }
  return "";
}

// Adds the names of the symbols that a loaded object needs and that look like the driver's.
void ListDriverSymbols(const dl_phdr_info& object, std::vector<std::string>& names) {
  const ElfW(Sym)* symbols = nullptr;
  const char* strings = nullptr;
  uint32_t count = 0;
  for (const ElfW(Phdr) & segment : std::span(object.dlpi_phdr, object.dlpi_phnum)) {
    if (segment.p_type != PT_DYNAMIC) continue;
    for (const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(object.dlpi_addr + segment.p_vaddr);
         entry->d_tag != DT_NULL; ++entry) {
      // The loader has relocated these, except in the vDSO.
      const ElfW(Addr) address =
          entry->d_un.d_ptr + (entry->d_un.d_ptr < object.dlpi_addr ? object.dlpi_addr : 0);
      if (entry->d_tag == DT_SYMTAB) symbols = reinterpret_cast<const ElfW(Sym)*>(address);
      if (entry->d_tag == DT_STRTAB) strings = reinterpret_cast<const char*>(address);
      // The second word is the number of all symbols, or in GNU's table of those before the hashed.
      if (entry->d_tag == DT_HASH || entry->d_tag == DT_GNU_HASH) {
        count = std::max(count, reinterpret_cast<const uint32_t*>(address)[1]);
      }
    }
  }
  if (symbols == nullptr || strings == nullptr) return;
  for (const ElfW(Sym) & symbol : std::span(symbols, count)) {
    if (symbol.st_shndx != SHN_UNDEF) continue;
    if (const std::string_view name = strings + symbol.st_name; name.starts_with("cu"))
      names.emplace_back(name);
  }
}

// The shim exports the functions of the cuda.h that it was built with. A program that links with a
// newer one, or with one for graphics, reaches the driver directly.
std::string FindUngatedSymbol(const Shim& shim) {
  struct Scan {
    unsigned long long objects_added = 0;
    bool changed = false;
    std::vector<std::string> names;
    std::string reason;
  };
  static Scan& scan = *new Scan;
  scan.changed = false;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t /*size*/, void* /*user*/) {
        scan.changed |= std::exchange(scan.objects_added, object->dlpi_adds) != object->dlpi_adds;
        if (scan.changed) ListDriverSymbols(*object, scan.names);
        return scan.changed ? 0 : 1;
      },
      nullptr);
  for (const std::string& name : std::exchange(scan.names, {})) {
    if (!shim.gate_covers(name.c_str()) && shim.find(name.c_str()) != nullptr) {
      scan.reason = "it links with " + name + ", which membroker does not know";
    }
  }
  return scan.reason;
}

}  // namespace

std::string WhyNeverMovable(const DriverApi& cuda, int devices) {
  if (devices != 1) return "it sees more than one GPU";
  int version = 0;
  if (cuda.DriverGetVersion(&version) != CUDA_SUCCESS || version < kOldestDriver) {
    return "the driver is older than CUDA 12.5";
  }
  if (cuda.Attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED, 0) != 0)
    return "the GPU shares the host's memory";
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  size_t unit = 0;
  if (cuda.Attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 0) == 0 ||
      cuda.MemGetAllocationGranularity(&unit, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM) !=
          CUDA_SUCCESS ||
      unit != kSegmentUnit.count()) {
    return "the GPU cannot map memory in chunks";
  }
  return "";
}

std::string WhyUnmovableNow(const Shim& shim) {
  const std::string reason = FindDirectDevice();
  return reason.empty() ? FindUngatedSymbol(shim) : reason;
}

}  // namespace mb::preload
