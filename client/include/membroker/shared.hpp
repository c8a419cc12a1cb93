// Named shared buffers. membroker/shared.h has the details of each call.
//
//   SharedBuffer weights = SharedBuffer::GetOrCreate(client, "weights", 10min);
//   if (!weights.sealed()) {
//     Load(weights.Allocate(size));
//     weights.Seal({.keep = true});
//   }

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "membroker/client.hpp"
#include "membroker/shared.h"

namespace membroker {

struct Tensor {
  std::string name{};
  std::string dtype{};
  uint64_t offset = 0;  // In bytes.
  std::vector<uint64_t> shape{};
  std::vector<uint64_t> strides{};  // In elements. None means row-major without gaps.

  bool operator==(const Tensor&) const = default;
};

struct SharedMetadata {
  std::vector<Tensor> tensors{};
  std::string user_data{};

  bool operator==(const SharedMetadata&) const = default;
};

struct SealOptions {
  bool keep = false;
  // Wait only for this stream's work, rather than for the whole device's.
  std::optional<void*> stream{};
  // Other users can open it with OpenOf.
  bool is_public = false;
  // While it is kept and nobody has it open, it goes when others need its room.
  bool evictable = false;
};

enum class SharedState : uint32_t {
  kClaimed = MEMBROKER_SHARED_CLAIMED,
  kFilling,
  kSealed,
  kRemoved,
  kLost
};

// The fields are those of membroker_shared_entry.
struct SharedEntry {
  std::string name;
  SharedState state{};
  bool kept = false;
  uint64_t id = 0;
  uint32_t device_index = 0;
  uint32_t waiters = 0;
  uint64_t size_bytes = 0;
  uint64_t charged_bytes = 0;
  std::string domain;
  std::string home;
  std::string owner;
  size_t tensor_count = 0;
  std::vector<uint32_t> pids;
  Wait idle{};
  bool is_public = false;
  bool evictable = false;
};

using SharedInfo = membroker_shared_info;

// A claim on a name, or a sealed buffer held open. Destroying it is Close(), without the error, so
// a filler that throws hands the name on.
class SharedBuffer : public detail::Owner<membroker_shared, membroker_shared_close> {
 public:
  using Owner::Owner;

  // Waits until a sealed buffer has the name.
  static SharedBuffer Open(const Client& client, const std::string& name, Wait wait = {}) {
    return Use(client, name, MEMBROKER_SHARED_OPEN, wait);
  }
  // The same for a public buffer of another user, who is given by name or uid.
  static SharedBuffer OpenOf(const Client& client, const std::string& owner,
                             const std::string& name, Wait wait = {}) {
    return Use(client, name, MEMBROKER_SHARED_OPEN, wait, owner);
  }
  // Claims a free name.
  static SharedBuffer Create(const Client& client, const std::string& name) {
    return Use(client, name, MEMBROKER_SHARED_CREATE, {});
  }
  // Unless the result is sealed(), this caller has won the name and is to fill it.
  static SharedBuffer GetOrCreate(const Client& client, const std::string& name,
                                  Wait wait = kForever) {
    return Use(client, name, MEMBROKER_SHARED_GET_OR_CREATE, wait);
  }

  static void Remove(const Client& client, const std::string& name) {
    detail::Check(membroker_shared_remove(client.get(), detail::ToC(name)));
  }

  // For operators.
  static void RemoveOf(const Client& client, const std::string& owner, const std::string& name) {
    detail::Check(membroker_shared_remove_of(client.get(), detail::ToC(name), detail::ToC(owner)));
  }

  static std::vector<SharedEntry> List(const Client& client) {
    membroker_shared_listing* handle = nullptr;
    const auto count = detail::Receive<size_t>(membroker_shared_list, client.get(), &handle);
    const detail::Owner<membroker_shared_listing, membroker_shared_listing_free> listing(handle);
    std::vector<SharedEntry> entries;
    for (size_t index = 0; index < count; ++index) {
      const auto c =
          detail::Fetch<membroker_shared_entry>(membroker_shared_listing_get, handle, index);
      entries.push_back({c.name, SharedState{c.state}, c.kept != 0, c.id, c.device_index, c.waiters,
                         c.size_bytes, c.charged_bytes, c.domain, c.home, c.owner, c.tensor_count,
                         std::vector(c.pids, c.pids + c.pid_count), Wait(c.idle_ns),
                         c.is_public != 0, c.evictable != 0});
    }
    return entries;
  }

  // Gives a claimed name zeroed memory, and returns its address.
  void* Allocate(uint64_t size, const SharedMetadata& metadata = {},
                 const AllocateOptions& options = {}) const {
    std::vector<membroker_tensor> tensors;
    tensors.reserve(metadata.tensors.size());
    for (const Tensor& tensor : metadata.tensors) {
      if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
        throw Error(MEMBROKER_ERROR_INVALID_ARGUMENT,
                    "a tensor needs one stride for each dimension, or none");
      }
      tensors.push_back({detail::ToC(tensor.name), detail::ToC(tensor.dtype), tensor.offset,
                         tensor.shape.size(), tensor.shape.data(),
                         tensor.strides.empty() ? nullptr : tensor.strides.data()});
    }
    const membroker_shared_metadata described{sizeof described, tensors.data(), tensors.size(),
                                              metadata.user_data.data(), metadata.user_data.size()};
    const membroker_allocate_options c = detail::ToC(options);
    return detail::Receive<void*>(membroker_shared_allocate, get(), size, &described, &c);
  }

  // Waits for the work that fills it, and lets others open it.
  void Seal(const SealOptions& options = {}) const {
    membroker_seal_options c{sizeof c, 0, options.stream.value_or(nullptr)};
    if (options.keep) c.flags |= MEMBROKER_SEAL_KEEP;
    if (options.stream) c.flags |= MEMBROKER_SEAL_AFTER_STREAM;
    if (options.is_public) c.flags |= MEMBROKER_SEAL_PUBLIC;
    if (options.evictable) c.flags |= MEMBROKER_SEAL_EVICTABLE;
    detail::Check(membroker_shared_seal(get(), &c));
  }

  SharedInfo info() const { return detail::Fetch<SharedInfo>(membroker_shared_get_info, get()); }
  bool sealed() const { return info().state == MEMBROKER_SHARED_SEALED; }
  // A device address on the cuda backend.
  const void* data() const { return info().data; }
  uint64_t size() const { return info().size_bytes; }

  SharedMetadata metadata() const {
    const SharedInfo all = info();
    SharedMetadata copy;
    for (size_t index = 0; index < all.tensor_count; ++index) {
      const membroker_tensor& c = all.tensors[index];
      copy.tensors.push_back(
          {c.name, c.dtype, c.offset_bytes, std::vector(c.shape, c.shape + c.rank),
           std::vector(c.strides, c.strides + (c.strides != nullptr ? c.rank : 0))});
    }
    if (all.user_data_size > 0) {
      copy.user_data.assign(static_cast<const char*>(all.user_data), all.user_data_size);
    }
    return copy;
  }

  // A reference that keeps the memory mapped, and a sealed buffer open, after Close().
  Buffer Share() const {
    return Buffer(detail::Receive<membroker_buffer*>(membroker_shared_get_buffer, get()));
  }

  void Close() { detail::Check(membroker_shared_close(release())); }

 private:
  static SharedBuffer Use(const Client& client, const std::string& name, membroker_shared_mode mode,
                          Wait wait, const std::string& owner = "") {
    const membroker_shared_options c{sizeof c, mode, 0, detail::Nanoseconds(wait),
                                     detail::ToC(owner)};
    return SharedBuffer(detail::Receive<membroker_shared*>(membroker_shared_open, client.get(),
                                                           detail::ToC(name), &c));
  }
};

}  // namespace membroker
