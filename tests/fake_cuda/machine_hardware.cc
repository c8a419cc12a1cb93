// Machine's kinds of device: compute modes, MPS, MIG, and memory that is shared with the host.

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "tests/fake_cuda/machine.h"
#include "tests/fake_cuda/machine_tables.h"

namespace mb::fake_cuda {

void Machine::SetHardware(int device, const Hardware& hardware) {
  const Lock lock(tables_);
  tables_->hardware.at(device) = hardware;
}

Hardware Machine::HardwareOf(int device) const {
  const Lock lock(tables_);
  return tables_->hardware.at(device);
}

std::string Machine::UuidOf(int device) const {
  return UuidText(device).replace(0, 3, HardwareOf(device).mig ? "MIG" : "GPU");
}

Bytes Machine::ReportedFree(int device) {
  return Total(device) - Used(device) - HardwareOf(device).page_cache;
}

void Machine::LookForMps() {
  const char* folder = std::getenv("CUDA_MPS_PIPE_DIRECTORY");
  const Lock lock(tables_);
  tables_->processes.rows[self_].finds_mps = folder == nullptr || access(folder, F_OK) == 0;
}

bool Machine::IsMpsClient(pid_t pid, int device) const {
  const Lock lock(tables_);
  return tables_->hardware.at(device).mps &&
         std::any_of(tables_->processes.begin(), tables_->processes.end(),
                     [pid](const Tables::Process& process) {
                       return process.pid == pid && process.alive && process.finds_mps;
                     });
}

bool Machine::ModeAdmitsContext(int device) {
  const Lock lock(tables_);
  const Hardware& hardware = tables_->hardware.at(device);
  if (hardware.mode != ComputeMode::kExclusiveProcess)
    return hardware.mode == ComputeMode::kDefault;
  Sweep();
  const bool through_mps = hardware.mps && tables_->processes.rows[self_].finds_mps;
  return std::none_of(tables_->processes.begin(), tables_->processes.end(),
                      [&](const Tables::Process& other) {
                        return other.has_context.at(device) && !(through_mps && other.finds_mps);
                      });
}

}  // namespace mb::fake_cuda
