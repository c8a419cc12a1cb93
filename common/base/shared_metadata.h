#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "common/base/bytes.h"

// What describes a shared buffer. proto/membroker/v1/shared.proto documents the fields. The library
// checks them before a fill starts, and the daemon again at the seal.
namespace mb {

inline constexpr size_t kMaxBufferName = 255;
inline constexpr size_t kMaxTensorName = 1024;
inline constexpr size_t kMaxTensorRank = 64;
inline constexpr size_t kMaxTensors = 32768;
// With its framing, it fits in a message of gRPC's usual 4 MiB.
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

// These two let a reader refuse input before it copies it.
absl::Status CheckMetadataAmount(size_t tensors, Bytes weight);
absl::Status CheckTensorRank(std::string_view name, size_t rank);

// What counts against kMaxMetadata.
Bytes WeightOf(const Tensor& tensor);
Bytes WeightOf(const SharedMetadata& metadata);

// Whether it is within the limits, and every tensor lies inside a buffer of `size` bytes.
absl::Status CheckMetadata(const SharedMetadata& metadata, Bytes size);

}  // namespace mb
