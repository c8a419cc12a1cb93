// Machine's call counts and injected faults.

#include <algorithm>
#include <thread>
#include <utility>

#include "tests/fake_cuda/machine.h"
#include "tests/fake_cuda/machine_tables.h"

namespace mb::fake_cuda {

int Machine::FunctionId(std::string_view name) {
  name = name.substr(0, name.find("_v"));
  const Lock lock(tables_);
  auto& functions = tables_->functions;
  auto* found = std::find_if(functions.begin(), functions.end(),
                             [&](const auto& known) { return name == known.data(); });
  if (found == functions.end()) name.copy(functions.Add().data(), found->size() - 1);
  return static_cast<int>(found - functions.begin());
}

bool Machine::Covers(int planned, int function) const {
  const std::string_view pattern = tables_->functions.rows[planned].data();
  if (!pattern.ends_with('*')) return planned == function;
  const std::string_view name = tables_->functions.rows[function].data();
  return name.starts_with(pattern.substr(0, pattern.size() - 1));
}

int Machine::OnCall(int function) {
  Tables::Process& self = tables_->processes.rows[self_];
  bool counted = false;
  const auto count = [&] { self.calls.at(function) += std::exchange(counted, true) ? 0 : 1; };
  // While faults are planned, whoever sees a call counted also sees what they did to it.
  if (tables_->faults.size == 0) count();
  while (tables_->faults.size != 0) {
    {
      const Lock lock(tables_);
      count();
      Fault due{.times = 0};
      for (Tables::PlannedFault& planned : tables_->faults) {
        Fault& fault = planned.fault;
        if (planned.pid != self.pid || fault.times == 0) continue;
        if (!Covers(planned.function, function)) continue;
        if (fault.skip > 0) {
          --fault.skip;
        } else {
          --fault.times;
          due = fault;
        }
      }
      if (due.result != 0) self.failed = function;
      if (!due.stall) return due.result;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  count();
  return 0;
}

uint64_t Machine::Calls(pid_t pid, std::string_view function) {
  const int wanted = FunctionId(function.empty() ? "*" : function);
  const Lock lock(tables_);
  uint64_t calls = 0;
  for (const Tables::Process& process : tables_->processes) {
    if (process.pid != pid) continue;
    for (size_t id = 0; id < tables_->functions.size; ++id) {
      if (Covers(wanted, static_cast<int>(id))) calls += process.calls[id];
    }
  }
  return calls;
}

void Machine::AddFault(pid_t pid, std::string_view function, const Fault& fault) {
  const int id = FunctionId(function);
  const Lock lock(tables_);
  tables_->faults.Add() = {.pid = pid, .function = id, .fault = fault};
}

void Machine::ClearFaults() {
  const Lock lock(tables_);
  tables_->faults.size = 0;
  for (std::atomic<DeviceState>& state : tables_->states) state = DeviceState::kWorking;
}

std::string Machine::TakeFailed(pid_t pid) {
  const Lock lock(tables_);
  for (Tables::Process& process : tables_->processes) {
    if ((pid != 0 && process.pid != pid) || !process.failed) continue;
    return tables_->functions.rows[*std::exchange(process.failed, std::nullopt)].data();
  }
  return "";
}

void Machine::SetState(int device, DeviceState state) { tables_->states.at(device) = state; }

DeviceState Machine::StateOf(int device) const { return tables_->states.at(device); }

bool Machine::Reach(int device) const {
  while (StateOf(device) == DeviceState::kHung) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return StateOf(device) == DeviceState::kWorking;
}

}  // namespace mb::fake_cuda
