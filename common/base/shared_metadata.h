#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "common/base/bytes.h"

// The metadata of a shared buffer: a table of the tensors in it, and free-form user data.
// proto/membroker/v1/shared.proto documents the fields. The library checks the metadata before the
// buffer is filled, and the daemon checks it again when the buffer is sealed.
namespace mb {

inline constexpr size_t kMaxBufferName = 255;
inline constexpr size_t kMaxTensorName = 1024;
inline constexpr size_t kMaxTensorRank = 64;
inline constexpr size_t kMaxTensors = 32768;
// Metadata of this size, with its framing, fits in gRPC's default message limit of 4 MiB.
inline constexpr Bytes kMaxMetadata = MiB(3);

struct Tensor {
  std::string name;
  std::string dtype;
  Bytes offset;
  std::vector<uint64_t> shape;
  std::vector<uint64_t> strides;

  bool operator==(const Tensor&) const = default;
};

struct SharedMetadata {
  std::vector<Tensor> tensors;
  std::string user_data;

  bool operator==(const SharedMetadata&) const = default;
};

absl::Status CheckBufferName(std::string_view name);

// Parts of CheckMetadata that need only counts, so that a caller can refuse oversized input before
// copying it. `weight` is as WeightOf computes it.
absl::Status CheckMetadataAmount(size_t tensors, Bytes weight);
absl::Status CheckTensorRank(std::string_view name, size_t rank);

// The number of bytes that a tensor's entry, or all the metadata, counts against kMaxMetadata.
Bytes WeightOf(const Tensor& tensor);
Bytes WeightOf(const SharedMetadata& metadata);

// OK if `metadata` is within the limits, and every tensor lies inside a buffer of `size` bytes.
absl::Status CheckMetadata(const SharedMetadata& metadata, Bytes size);

}  // namespace mb
