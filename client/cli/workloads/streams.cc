#include "client/cli/workloads/streams.h"

#include <dlfcn.h>

#include "client/cli/pattern/buffer_pattern.h"
#include "common/base/status_macros.h"
#include "common/cuda/driver.h"

namespace mb::cli {

absl::StatusOr<std::vector<OwnedStream>> CreateStreams(const membroker::Client& client, int device,
                                                       uint32_t count) {
  std::vector<OwnedStream> streams;
  const membroker::DeviceInfo info = client.GetDevice(device);
  if (info.backend == MEMBROKER_BACKEND_HOST) {
    while (streams.size() < count) streams.push_back(std::make_shared<char>());
    return streams;
  }
  MB_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  auto* const create =
      reinterpret_cast<CUresult (*)(CUstream*, unsigned)>(dlsym(driver->library, "cuStreamCreate"));
  auto* const destroy =
      reinterpret_cast<CUresult (*)(CUstream)>(dlsym(driver->library, "cuStreamDestroy_v2"));
  MB_ASSIGN_OR_RETURN(CUcontext context, RetainContext(*driver, client.FindDevice(info.uuid)));
  const ScopedContext scope(*driver, context);
  while (streams.size() < count) {
    CUstream stream = nullptr;
    MB_RETURN_IF_ERROR(driver->Check(create(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate"));
    streams.emplace_back(stream, destroy);
  }
  return streams;
}

}  // namespace mb::cli
