#pragma once

#include "client/preload/interceptor.h"

// The shim's side of the launch gate: the gate itself, and a stub for each driver function that has
// no hook. A stub passes the gate and calls the function with whatever arguments it was given.
// Threads: any, without locks.
namespace mb::preload {

LaunchGate& TheGate();

// Is inside the gate until the end of the scope, unless `result()` is an error. It may wait for the
// process's memory to come back. In a thread that is inside already it does nothing.
class GatePass {
 public:
  GatePass();
  GatePass(const GatePass&) = delete;
  GatePass& operator=(const GatePass&) = delete;
  ~GatePass();

  CUresult result() const { return result_; }

 private:
  CUresult result_ = CUDA_SUCCESS;
  bool entered_ = false;
};

// Adds `change` to the number of reasons for which the calling thread's calls skip the gate.
void ChangeGateExemption(int change);

// Whether the name is that of a driver function which must pass the gate.
bool NeedsGate(const char* name);
// Whether a program that links with this symbol of the driver cannot get around the gate by it.
bool GateCovers(const char* symbol);

// A stub for the driver's `function`, which the program has looked up.
void* StubFor(void* function);

}  // namespace mb::preload
