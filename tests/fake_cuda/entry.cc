#include "tests/fake_cuda/entry.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <stdexcept>

namespace mb::fake_cuda {
namespace {

void PlanFaults(Machine& machine, const std::string& list, std::string_view prefix) {
  std::istringstream entries(list);
  for (std::string entry; std::getline(entries, entry, ',');) {
    std::replace(entry.begin(), entry.end(), ':', ' ');
    std::istringstream fields(entry);
    std::string function;
    uint64_t nth = 0;
    Fault fault;
    if (!(fields >> function >> nth >> fault.result) || nth == 0 ||
        (!fields.eof() && !(fields >> fault.times))) {
      throw std::invalid_argument("'" + list + "' is not a list of FUNCTION:NTH:RESULT[:TIMES]");
    }
    fault.skip = nth - 1;
    if (fault.result == -1) fault = {.skip = fault.skip, .times = UINT64_MAX, .stall = true};
    if (function.starts_with(prefix)) machine.AddFault(getpid(), function, fault);
  }
}

}  // namespace

Machine* JoinedMachine(std::string_view prefix) {
  static Machine* const machine = [&] {
    const char* folder = std::getenv(kFolderVariable);
    Machine* joined = folder == nullptr ? nullptr : Machine::Join(folder);
    const char* faults = std::getenv("MEMBROKER_FAKE_CUDA_FAIL");
    if (joined != nullptr && faults != nullptr) PlanFaults(*joined, faults, prefix);
    return joined;
  }();
  return machine;
}

}  // namespace mb::fake_cuda
