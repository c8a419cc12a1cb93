// A library for CUDA_INJECTION64_PATH that counts what a process does outside the launch gate, and
// prints the totals at exit. It has no device code.
//
// CUPTI's callbacks show calls of the driver's API. Its activity records show each operation on the
// device, also those that a library starts through the driver's private tables.

#include <cupti.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

namespace {

struct Call {
  const char* name = "no call of the API";
  bool gated = false;
};

struct Counts {
  std::mutex mutex;
  std::unordered_map<uint32_t, Call> by_correlation_id;
  std::map<std::string, size_t> missed;
  size_t calls = 0;
  size_t calls_outside = 0;
  size_t operations = 0;
  size_t operations_outside = 0;
};

// Never destroyed, since callbacks go on while the process exits.
Counts& counts = *new Counts;
int (*thread_in_gate)() = nullptr;

void Must(CUptiResult result, const char* what) {
  if (result == CUPTI_SUCCESS) return;
  std::fprintf(stderr, "%s failed with CUPTI error %d\n", what, result);
  std::_Exit(1);
}

bool TouchesMemory(std::string_view name) {
  if (name.find("cuLaunchHostFunc") == 0) return false;
  for (const char* prefix :
       {"cuLaunch", "cuMemcpy", "cuMemset", "cuGraphLaunch", "cuGraphUpload", "cuStreamWriteValue",
        "cuStreamWaitValue", "cuStreamBatchMemOp", "cuMemBatchDecompress"}) {
    if (name.find(prefix) == 0) return true;
  }
  return false;
}

void CUPTIAPI OnCall(void*, CUpti_CallbackDomain domain, CUpti_CallbackId, const void* data) {
  // An operation may bear the id of the runtime's call that led to the driver's.
  thread_local uint32_t runtime_id = 0;
  const auto& info = *static_cast<const CUpti_CallbackData*>(data);
  const bool entering = info.callbackSite == CUPTI_API_ENTER;
  if (domain == CUPTI_CB_DOMAIN_RUNTIME_API) runtime_id = entering ? info.correlationId : 0;
  if (!entering || info.functionName == nullptr) return;

  const bool gated = thread_in_gate != nullptr && thread_in_gate() != 0;
  const std::lock_guard lock(counts.mutex);
  Call& call = counts.by_correlation_id.try_emplace(info.correlationId, Call{info.functionName})
                   .first->second;
  call.gated |= gated;
  if (gated && runtime_id != 0) counts.by_correlation_id[runtime_id].gated = true;
  if (!TouchesMemory(info.functionName)) return;
  ++counts.calls;
  if (gated) return;
  ++counts.calls_outside;
  ++counts.missed[info.functionName];
}

void CountOperation(uint32_t correlation_id, const char* name) {
  const std::lock_guard lock(counts.mutex);
  const Call& call = counts.by_correlation_id[correlation_id];
  ++counts.operations;
  if (call.gated) return;
  ++counts.operations_outside;
  ++counts.missed[std::string(name ? name : "a kernel").substr(0, 80) + " in " + call.name];
}

void CUPTIAPI GiveBuffer(uint8_t** buffer, size_t* size, size_t* most_records) {
  *size = size_t{4} << 20;
  *buffer = static_cast<uint8_t*>(std::malloc(*size));
  *most_records = 0;
}

void CUPTIAPI ReadBuffer(CUcontext context, uint32_t stream, uint8_t* buffer, size_t, size_t size) {
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, size, &record) == CUPTI_SUCCESS) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
      const auto* kernel = reinterpret_cast<CUpti_ActivityKernel10*>(record);
      CountOperation(kernel->correlationId, kernel->name);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
      CountOperation(reinterpret_cast<CUpti_ActivityMemcpy6*>(record)->correlationId, "a copy");
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
      CountOperation(reinterpret_cast<CUpti_ActivityMemset4*>(record)->correlationId, "a memset");
    }
  }
  std::free(buffer);
  size_t dropped = 0;
  cuptiActivityGetNumDroppedRecords(context, stream, &dropped);
  const std::lock_guard lock(counts.mutex);
  if (dropped > 0) counts.missed["records that CUPTI dropped"] += dropped;
}

void Report() {
  Must(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), "cuptiActivityFlushAll");
  const std::lock_guard lock(counts.mutex);
  for (const auto& [name, count] : counts.missed) {
    std::fprintf(stderr, "gate missed: %zu of %s\n", count, name.c_str());
  }
  std::fprintf(stderr, "gate totals: %zu calls, %zu outside; %zu operations, %zu outside\n",
               counts.calls, counts.calls_outside, counts.operations, counts.operations_outside);
}

}  // namespace

extern "C" int InitializeInjection() {
  thread_in_gate = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "membroker_thread_in_gate"));
  std::fprintf(stderr, "gate counter started%s\n", thread_in_gate ? "" : ", and found no gate");
  CUpti_SubscriberHandle subscriber = nullptr;
  Must(cuptiSubscribe(&subscriber, OnCall, nullptr), "cuptiSubscribe");
  for (const auto domain : {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_CB_DOMAIN_RUNTIME_API}) {
    Must(cuptiEnableDomain(1, subscriber, domain), "cuptiEnableDomain");
  }
  Must(cuptiActivityRegisterCallbacks(GiveBuffer, ReadBuffer), "cuptiActivityRegisterCallbacks");
  for (const auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY,
                          CUPTI_ACTIVITY_KIND_MEMSET}) {
    Must(cuptiActivityEnable(kind), "cuptiActivityEnable");
  }
  std::atexit(Report);
  return 1;
}
