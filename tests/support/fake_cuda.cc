#include "tests/support/fake_cuda.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <stdexcept>

#include "tests/fake_cuda/machine.h"
#include "tests/support/paths.h"

namespace mb::test {
namespace {

// Once it is loaded by its path, loading it by name finds the same library.
void* LoadStandIn(const std::string& name) {
  void* library = dlopen(BuildPath("tests/fake_cuda/" + name).c_str(), RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  if (dlopen(name.c_str(), RTLD_NOW) != library) {
    throw std::runtime_error("the real " + name + " was loaded before the stand-in");
  }
  return library;
}

}  // namespace

FakeCuda::FakeCuda(const std::vector<Bytes>& devices, Bytes context)
    : machine_(fake_cuda::Machine::Create(folder_.path(), devices, context)) {}

FakeCuda::~FakeCuda() = default;

FakeCuda& FakeCuda::ForThisProcess() {
  // Never destroyed, since other threads may call the driver while the process exits.
  static FakeCuda* const machine = [] {
    auto* made = new FakeCuda(std::vector(4, GiB(8)));
    for (const auto& [name, value] : made->environment()) {
      value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
    }
    LoadStandIn("libcuda.so.1");
    LoadStandIn("libnvidia-ml.so.1");
    static const pid_t owner = getpid();
    std::atexit([] {
      std::error_code ignored;
      if (getpid() == owner) std::filesystem::remove_all(ForThisProcess().folder_.path(), ignored);
    });
    return made;
  }();
  return *machine;
}

Environment FakeCuda::environment() const {
  std::string libraries = BuildPath("tests/fake_cuda");
  if (const char* others = std::getenv("LD_LIBRARY_PATH")) libraries += std::string(":") + others;
  return {{fake_cuda::kFolderVariable, folder_.path()},
          {"LD_LIBRARY_PATH", libraries},
          {"CUDA_VISIBLE_DEVICES", std::nullopt}};
}

void FakeCuda::SetHardware(int device, const fake_cuda::Hardware& hardware) {
  machine_->SetHardware(device, hardware);
}

bool FakeCuda::IsMpsClient(pid_t pid, int device) const {
  return machine_->IsMpsClient(pid, device);
}

std::string FakeCuda::Uuid(int device) { return fake_cuda::UuidText(device); }

Bytes FakeCuda::Used(int device) const { return machine_->Used(device); }

size_t FakeCuda::Allocations() const { return machine_->Allocations(); }

void FakeCuda::Fail(pid_t pid, const std::string& function, int result, uint64_t nth,
                    uint64_t times) {
  machine_->AddFault(pid, function, {.result = result, .skip = nth - 1, .times = times});
}

void FakeCuda::Stall(pid_t pid, const std::string& function, uint64_t skip, uint64_t times) {
  machine_->AddFault(pid, function, {.skip = skip, .times = times, .stall = true});
}

void FakeCuda::LoseDevice(int device) { machine_->SetState(device, fake_cuda::DeviceState::kLost); }

void FakeCuda::HangDevice(int device) { machine_->SetState(device, fake_cuda::DeviceState::kHung); }

void FakeCuda::ClearFaults() { machine_->ClearFaults(); }

std::string FakeCuda::TakeFailed(pid_t pid) { return machine_->TakeFailed(pid); }

uint64_t FakeCuda::Calls(pid_t pid, const std::string& function) const {
  return machine_->Calls(pid, function);
}

void FakeCuda::FaultStream(CUstream stream, CUresult result) {
  auto* fault = reinterpret_cast<CUresult (*)(CUstream, CUresult)>(
      dlsym(LoadStandIn("libcuda.so.1"), "fakeCudaFaultStream"));
  if (fault(stream, result) != CUDA_SUCCESS) throw std::runtime_error("no such stream to fault");
}

}  // namespace mb::test
