// Buffers, which are whole device allocations, and reservations, which account for memory that the
// program allocates itself. Client makes both. membroker/buffer.h has the details of each call.

#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "membroker/base.hpp"
#include "membroker/buffer.h"

namespace membroker {

// The bytes of a cudaIpcMemHandle_t.
using IpcHandle = std::array<unsigned char, sizeof(membroker_buffer_info::ipc_handle)>;

// One reference to a whole segment. Destroying it is Free(), without the error.
class Buffer : public detail::Owner<membroker_buffer, membroker_buffer_free> {
 public:
  using Owner::Owner;

  // A buffer without memory, for Bind.
  static Buffer Placeholder() {
    return Buffer(detail::Receive<membroker_buffer*>(membroker_buffer_create_placeholder));
  }

  // A device address on the cuda backend. Null until a lazy buffer is resolved.
  void* data() const { return info().data; }
  uint64_t size() const { return info().size_bytes; }
  uint64_t charged_size() const { return info().charged_bytes; }
  uint64_t id() const { return info().id; }
  uint32_t device_index() const { return info().device_index; }

  // Absent on the host backend, and until a lazy buffer is resolved.
  std::optional<IpcHandle> ipc_handle() const {
    const membroker_buffer_info all = info();
    if (all.has_ipc_handle == 0) return std::nullopt;
    IpcHandle handle;
    std::copy_n(all.ipc_handle, handle.size(), handle.begin());
    return handle;
  }

  // Backs a lazy buffer, unless that has happened, and returns its address.
  void* Resolve(Wait wait = {}) const {
    return detail::Receive<void*>(membroker_buffer_resolve, get(), detail::Nanoseconds(wait));
  }

  // Another reference to the same buffer.
  Buffer Share() const {
    return Buffer(detail::Receive<membroker_buffer*>(membroker_buffer_retain, get()));
  }

  // Gives this placeholder, and every reference to it, the segment of `reserved`.
  void Bind(Buffer&& reserved) const {
    detail::Check(membroker_buffer_bind(get(), reserved.get()));
    reserved.Free();
  }

  // Ends this reference. The last one waits for the device's work and gives the memory back.
  void Free() { detail::Check(membroker_buffer_free(release())); }

  // Ends this reference once the work now in `stream` has finished. Never blocks.
  void FreeAfter(void* stream) { detail::Check(membroker_buffer_free_after(release(), stream)); }

 private:
  membroker_buffer_info info() const {
    return detail::Fetch<membroker_buffer_info>(membroker_buffer_get_info, get());
  }
};

// The fields are those of membroker_grow_options.
struct GrowOptions {
  Wait wait{};
  uint64_t preferred = 0;
  uint64_t slack = 0;
  bool driver_refused = false;
};

// A charge for memory that the program gets from the driver itself. Destroying it releases it.
class Reservation : public detail::Owner<membroker_reservation, membroker_reservation_release> {
 public:
  using Owner::Owner;

  uint64_t id() const { return info().id; }
  uint64_t size() const { return info().size_bytes; }

  void Grow(uint64_t by, Wait wait = {}) const {
    detail::Check(membroker_reservation_grow(get(), by, detail::Nanoseconds(wait)));
  }
  void Shrink(uint64_t by) const { detail::Check(membroker_reservation_shrink(get(), by)); }
  // Returns how much was granted, which is at least `by`.
  uint64_t GrowAhead(uint64_t by, const GrowOptions& options) const {
    membroker_grow_options c{sizeof c, detail::Nanoseconds(options.wait), options.preferred,
                             options.slack, 0};
    if (options.driver_refused) c.flags |= MEMBROKER_GROW_DRIVER_REFUSED;
    return detail::Receive<uint64_t>(membroker_reservation_grow_ahead, get(), by, &c);
  }
  void Shrink(uint64_t by, uint64_t slack) const {
    detail::Check(membroker_reservation_shrink_to_slack(get(), by, slack));
  }
  void SetSlack(uint64_t slack) const {
    detail::Check(membroker_reservation_set_slack(get(), slack));
  }
  void Release() { detail::Check(membroker_reservation_release(release())); }

 private:
  membroker_reservation_info info() const {
    return detail::Fetch<membroker_reservation_info>(membroker_reservation_get_info, get());
  }
};

}  // namespace membroker
