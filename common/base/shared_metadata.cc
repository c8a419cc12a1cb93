#include "common/base/shared_metadata.h"

#include <algorithm>
#include <array>
#include <limits>
#include <unordered_set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/utf8.h"

namespace mb {
namespace {

struct Dtype {
  std::string_view name;
  uint64_t bytes;
};

constexpr auto kDtypes = std::to_array<Dtype>({
    {"bool", 1},           {"int8", 1},
    {"int16", 2},          {"int32", 4},
    {"int64", 8},          {"uint8", 1},
    {"uint16", 2},         {"uint32", 4},
    {"uint64", 8},         {"float16", 2},
    {"bfloat16", 2},       {"float32", 4},
    {"float64", 8},        {"complex32", 4},
    {"complex64", 8},      {"complex128", 16},
    {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1}, {"float4_e2m1fn_x2", 1},
});

// Frameworks keep counts and strides in signed 64-bit numbers.
constexpr Bytes kMostAddressable(std::numeric_limits<int64_t>::max());

std::string Label(std::string_view name) {
  return name.empty() ? "the array" : "the tensor " + Quote(name);
}

absl::Status CheckText(const char* what, std::string_view text, size_t most) {
  if (text.size() > most) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the %s %s is %d bytes long, and the limit is %d; shorten it", what,
                        Quote(text), text.size(), most));
  }
  if (IsUtf8(text) && text.find('\0') == std::string_view::npos) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("the %s %s is not text; use UTF-8 without a zero byte", what, Quote(text)));
}

absl::Status UnknownDtype(const Tensor& tensor) {
  const auto name = [](std::string* out, const Dtype& dtype) { out->append(dtype.name); };
  return absl::InvalidArgumentError(absl::StrFormat("%s has the unknown dtype %s; use one of %s",
                                                    Label(tensor.name), Quote(tensor.dtype),
                                                    absl::StrJoin(kDtypes, ", ", name)));
}

// From the first byte of the tensor to the end of its last element. Unlimited if it, or any figure
// that a framework would work out on the way, overflows.
Bytes SpanOf(const Tensor& tensor, Bytes element) {
  Bytes dense = element;
  Bytes strided = element;
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    const uint64_t length = std::max<uint64_t>(tensor.shape[axis], 1);
    dense = dense * length;
    if (tensor.strides.empty()) continue;
    const Bytes step = element * tensor.strides[axis];
    if (step > kMostAddressable) return Bytes::Unlimited();
    strided += step * (length - 1);
  }
  if (std::max(dense, strided) > kMostAddressable) return Bytes::Unlimited();
  if (std::count(tensor.shape.begin(), tensor.shape.end(), 0) > 0) return {};
  return tensor.strides.empty() ? dense : strided;
}

absl::Status CheckTensor(const Tensor& tensor, Bytes size) {
  MB_RETURN_IF_ERROR(CheckText("tensor name", tensor.name, kMaxTensorName));
  MB_RETURN_IF_ERROR(CheckTensorRank(tensor.name, tensor.shape.size()));
  const auto* dtype = std::find_if(kDtypes.begin(), kDtypes.end(),
                                   [&](const Dtype& known) { return known.name == tensor.dtype; });
  if (dtype == kDtypes.end()) return UnknownDtype(tensor);
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d dimensions and %d strides; give one for each, or none",
                        Label(tensor.name), tensor.shape.size(), tensor.strides.size()));
  }
  if (tensor.offset.count() % dtype->bytes != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s starts at byte %d; for %s, use a multiple of %d", Label(tensor.name),
                        tensor.offset.count(), tensor.dtype, dtype->bytes));
  }
  const Bytes end = tensor.offset + SpanOf(tensor, Bytes(dtype->bytes));
  if (end <= size && !end.unlimited()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s (%s, shape [%s], from byte %d) does not fit: it %s, and the buffer has %d bytes; correct "
      "it, or make the buffer larger",
      Label(tensor.name), tensor.dtype, absl::StrJoin(tensor.shape, ", "), tensor.offset.count(),
      end.unlimited() ? "overflows 64 bits" : absl::StrFormat("ends at byte %d", end.count()),
      size.count()));
}

}  // namespace

absl::Status CheckBufferName(std::string_view name) {
  if (name.empty()) return absl::InvalidArgumentError("a shared buffer's name must not be empty");
  return CheckText("buffer name", name, kMaxBufferName);
}

absl::Status CheckMetadataAmount(size_t tensors, Bytes weight) {
  if (tensors > kMaxTensors) {
    return absl::OutOfRangeError(absl::StrFormat(
        "the metadata has %d tensors, and the limit is %d; spread them over several buffers",
        tensors, kMaxTensors));
  }
  if (weight <= kMaxMetadata) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrFormat(
      "the metadata takes at least %d bytes, and the limit is %s; shorten its names or user data, "
      "or use several buffers",
      weight.count(), FormatBytes(kMaxMetadata)));
}

absl::Status CheckTensorRank(std::string_view name, size_t rank) {
  if (rank <= kMaxTensorRank) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrFormat(
      "%s has %d dimensions, and the limit is %d; reshape it", Label(name), rank, kMaxTensorRank));
}

Bytes WeightOf(const Tensor& tensor) {
  return Bytes(tensor.name.size() + 32 + 8 * (tensor.shape.size() + tensor.strides.size()));
}

Bytes WeightOf(const SharedMetadata& metadata) {
  Bytes weight(metadata.user_data.size());
  for (const Tensor& tensor : metadata.tensors) weight += WeightOf(tensor);
  return weight;
}

absl::Status CheckMetadata(const SharedMetadata& metadata, Bytes size) {
  MB_RETURN_IF_ERROR(CheckMetadataAmount(metadata.tensors.size(), WeightOf(metadata)));
  std::unordered_set<std::string_view> names;
  for (const Tensor& tensor : metadata.tensors) {
    MB_RETURN_IF_ERROR(CheckTensor(tensor, size));
    if (names.insert(tensor.name).second) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("two tensors have the name %s; give each its own", Quote(tensor.name)));
  }
  return absl::OkStatus();
}

}  // namespace mb
