// The C functions of membroker/shared.h: named shared buffers.

#include "membroker/shared.h"

#include <cstddef>
#include <cstring>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/abi/handles.h"
#include "client/memory/shared_use.h"

struct membroker_shared {
  std::unique_ptr<mb::memory::SharedUse> use;
  std::once_flag described;
  std::vector<membroker_tensor> tensors;  // They point into the use's metadata.
};

struct membroker_shared_listing {
  mb::v1::ListSharedResponse wire;
  std::vector<std::vector<uint32_t>> pids;
};

namespace {

using mb::Bytes;
using mb::abi::Guard;
using mb::abi::ReadOptions;
using mb::abi::ToDuration;
using mb::abi::UnknownFlags;
using mb::abi::WriteReport;
using mb::memory::SharedUse;

// Text past its limit is refused anyway, so only enough of it is read to tell that.
std::string ReadText(const char* text) {
  return text == nullptr ? "" : std::string(text, strnlen(text, mb::kMaxMetadata.count() + 1));
}

absl::StatusOr<mb::Tensor> ReadTensor(const membroker_tensor& given) {
  mb::Tensor tensor{ReadText(given.name), ReadText(given.dtype), Bytes(given.offset_bytes)};
  MB_RETURN_IF_ERROR(mb::CheckTensorRank(tensor.name, given.rank));
  if (given.rank == 0) return tensor;
  if (given.shape == nullptr) return mb::abi::NullError("the shape of a tensor with dimensions");
  tensor.shape.assign(given.shape, given.shape + given.rank);
  if (given.strides != nullptr) tensor.strides.assign(given.strides, given.strides + given.rank);
  return tensor;
}

absl::StatusOr<mb::SharedMetadata> ReadMetadata(const membroker_shared_metadata* pointer) {
  MB_ASSIGN_OR_RETURN(const membroker_shared_metadata given, ReadOptions(pointer));
  if (given.tensor_count > 0) MB_REQUIRE(given.tensors);
  if (given.user_data_size > 0) MB_REQUIRE(given.user_data);
  Bytes weight(given.user_data_size);
  MB_RETURN_IF_ERROR(mb::CheckMetadataAmount(given.tensor_count, weight));
  mb::SharedMetadata metadata;
  for (const membroker_tensor& tensor : std::span(given.tensors, given.tensor_count)) {
    MB_ASSIGN_OR_RETURN(metadata.tensors.emplace_back(), ReadTensor(tensor));
    weight += mb::WeightOf(metadata.tensors.back());
    MB_RETURN_IF_ERROR(mb::CheckMetadataAmount(given.tensor_count, weight));
  }
  metadata.user_data =
      std::string_view(static_cast<const char*>(given.user_data), given.user_data_size);
  return metadata;
}

void DescribeTensors(membroker_shared& shared) {
  for (const mb::v1::Tensor& tensor : shared.use->metadata().tensors()) {
    shared.tensors.push_back({tensor.name().c_str(), tensor.dtype().c_str(), tensor.offset_bytes(),
                              static_cast<size_t>(tensor.shape_size()), tensor.shape().data(),
                              tensor.strides().empty() ? nullptr : tensor.strides().data()});
  }
}

membroker_shared_info Describe(membroker_shared& shared) {
  const SharedUse::Info info = shared.use->info();
  const char* name = shared.use->name().c_str();
  if (info.state == SharedUse::State::kClaimed) {
    return {.name = name, .state = MEMBROKER_SHARED_CLAIMED, .created = 1};
  }
  std::call_once(shared.described, DescribeTensors, shared);
  const std::string& user_data = shared.use->metadata().user_data();
  const bool sealed = info.state == SharedUse::State::kSealed;
  return {.name = name,
          .state = sealed ? MEMBROKER_SHARED_SEALED : MEMBROKER_SHARED_FILLING,
          .created = info.created ? 1 : 0,
          .kept = info.kept ? 1 : 0,
          .read_only = info.read_only ? 1 : 0,
          .device = info.ordinal,
          .device_index = info.memory.device,
          .id = mb::Raw(info.id),
          .data = info.memory.segment.base,
          .size_bytes = info.memory.size.count(),
          .charged_bytes = info.memory.segment.size.count(),
          .tensors = shared.tensors.data(),
          .tensor_count = shared.tensors.size(),
          .user_data = user_data.data(),
          .user_data_size = user_data.size()};
}

membroker_shared_entry Describe(const mb::v1::SharedStatus& status,
                                const std::vector<uint32_t>& pids) {
  constexpr auto kStateShift = MEMBROKER_SHARED_FILLING - int{mb::v1::SHARED_STATE_FILLING};
  return {.name = status.name().c_str(),
          .state = static_cast<membroker_shared_state>(status.state() + kStateShift),
          .kept = status.kept() ? 1 : 0,
          .id = status.id(),
          .device_index = status.device(),
          .waiters = static_cast<uint32_t>(status.waiters()),
          .size_bytes = status.size_bytes(),
          .charged_bytes = status.charged_bytes(),
          .domain = status.domain().c_str(),
          .home = status.home().c_str(),
          .owner = status.owner().c_str(),
          .tensor_count = status.tensors(),
          .pids = pids.data(),
          .pid_count = pids.size(),
          .idle_ns = status.idle_ms() * 1'000'000,
          .is_public = status.public_() ? 1 : 0,
          .evictable = status.evictable() ? 1 : 0};
}

}  // namespace

membroker_status membroker_shared_open(membroker_client* client, const char* name,
                                       const membroker_shared_options* options,
                                       membroker_shared** shared) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(client);
    MB_REQUIRE(name);
    MB_REQUIRE(shared);
    MB_ASSIGN_OR_RETURN(const membroker_shared_options how,
                        ReadOptions(options, offsetof(membroker_shared_options, owner)));
    if (how.flags != 0) return UnknownFlags(how.flags);
    if (how.mode > MEMBROKER_SHARED_GET_OR_CREATE) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%d is not a mode; give MEMBROKER_SHARED_OPEN, _CREATE or _GET_OR_CREATE", how.mode));
    }
    const auto mode = static_cast<mb::v1::SharedMode>(how.mode + mb::v1::SHARED_MODE_OPEN);
    auto made = std::make_unique<membroker_shared>();
    MB_ASSIGN_OR_RETURN(made->use, SharedUse::Open(client->client, name, ReadText(how.owner), mode,
                                                   ToDuration(how.wait_ns)));
    *shared = made.release();
    return absl::OkStatus();
  });
}

membroker_status membroker_shared_allocate(membroker_shared* shared, uint64_t size,
                                           const membroker_shared_metadata* metadata,
                                           const membroker_allocate_options* options, void** data) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(shared);
    MB_ASSIGN_OR_RETURN(const membroker_allocate_options how, ReadOptions(options));
    if (how.flags != 0) return UnknownFlags(how.flags);
    MB_ASSIGN_OR_RETURN(const mb::SharedMetadata described, ReadMetadata(metadata));
    SharedUse& use = *shared->use;
    MB_ASSIGN_OR_RETURN(const mb::DeviceIndex device, use.client()->devices().Resolve(how.device));
    MB_ASSIGN_OR_RETURN(std::byte * base,
                        use.Allocate(device, Bytes(size), described, ToDuration(how.wait_ns)));
    if (data != nullptr) *data = base;
    return absl::OkStatus();
  });
}

membroker_status membroker_shared_seal(membroker_shared* shared,
                                       const membroker_seal_options* options) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(shared);
    MB_ASSIGN_OR_RETURN(const membroker_seal_options how, ReadOptions(options));
    constexpr uint64_t kKnown = MEMBROKER_SEAL_KEEP | MEMBROKER_SEAL_AFTER_STREAM |
                                MEMBROKER_SEAL_PUBLIC | MEMBROKER_SEAL_EVICTABLE;
    if ((how.flags & ~kKnown) != 0) return UnknownFlags(how.flags & ~kKnown);
    const auto has = [&](uint64_t flag) { return (how.flags & flag) != 0; };
    SharedUse::SealOptions seal{.keep = has(MEMBROKER_SEAL_KEEP),
                                .is_public = has(MEMBROKER_SEAL_PUBLIC),
                                .evictable = has(MEMBROKER_SEAL_EVICTABLE)};
    if (has(MEMBROKER_SEAL_AFTER_STREAM)) seal.stream = static_cast<mb::stream::Stream>(how.stream);
    return shared->use->Seal(seal);
  });
}

membroker_status membroker_shared_get_info(membroker_shared* shared, membroker_shared_info* info) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(shared);
    return WriteReport(Describe(*shared), info);
  });
}

membroker_status membroker_shared_get_buffer(membroker_shared* shared, membroker_buffer** buffer) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(shared);
    MB_REQUIRE(buffer);
    MB_ASSIGN_OR_RETURN(mb::memory::Buffer reference, shared->use->Share());
    *buffer = new membroker_buffer{std::move(reference)};
    return absl::OkStatus();
  });
}

membroker_status membroker_shared_close(membroker_shared* shared) {
  return mb::abi::EndHandle(shared, [](membroker_shared& own) { return own.use->Close(); });
}

membroker_status membroker_shared_remove(membroker_client* client, const char* name) {
  return membroker_shared_remove_of(client, name, nullptr);
}

membroker_status membroker_shared_remove_of(membroker_client* client, const char* name,
                                            const char* owner) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(client);
    MB_REQUIRE(name);
    return mb::memory::RemoveShared(*client->client, name, ReadText(owner));
  });
}

membroker_status membroker_shared_list(membroker_client* client, membroker_shared_listing** listing,
                                       size_t* count) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(client);
    MB_REQUIRE(listing);
    MB_REQUIRE(count);
    auto made = std::make_unique<membroker_shared_listing>();
    MB_ASSIGN_OR_RETURN(made->wire, mb::memory::ListShared(*client->client));
    for (const mb::v1::SharedStatus& status : made->wire.buffers()) {
      std::vector<uint32_t>& pids = made->pids.emplace_back();
      for (const mb::v1::SharedUser& user : status.users()) pids.push_back(user.pid());
    }
    *count = made->pids.size();
    *listing = made.release();
    return absl::OkStatus();
  });
}

membroker_status membroker_shared_listing_get(membroker_shared_listing* listing, size_t index,
                                              membroker_shared_entry* entry) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(listing);
    if (index >= listing->pids.size()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "there is no entry %d; the listing has %d, counted from 0", index, listing->pids.size()));
    }
    return WriteReport(
        Describe(listing->wire.buffers(static_cast<int>(index)), listing->pids[index]), entry,
        offsetof(membroker_shared_entry, is_public));
  });
}

void membroker_shared_listing_free(membroker_shared_listing* listing) { delete listing; }
