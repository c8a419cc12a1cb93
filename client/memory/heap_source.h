#pragma once

#include <memory>

#include "client/heap/segment_source.h"
#include "client/memory/client.h"

namespace mb::memory {

// Makes the source from which a heap gets its segments. The source asks the daemon for them as
// `client`, and maps them with `mapper`, which must be that of `device`.
std::shared_ptr<heap::SegmentSource> MakeHeapSource(std::shared_ptr<Client> client,
                                                    DeviceIndex device, Mapper& mapper);

}  // namespace mb::memory
