#include "proto/convert_shared.h"

namespace mb {

v1::SharedMetadata ToWire(const SharedMetadata& metadata) {
  v1::SharedMetadata wire;
  for (const Tensor& tensor : metadata.tensors) {
    v1::Tensor& out = *wire.add_tensors();
    out.set_name(tensor.name);
    out.set_dtype(tensor.dtype);
    out.set_offset_bytes(tensor.offset.count());
    for (const auto extent : tensor.shape) out.add_shape(extent);
    for (const auto stride : tensor.strides) out.add_strides(stride);
  }
  wire.set_user_data(metadata.user_data);
  return wire;
}

SharedMetadata FromWire(const v1::SharedMetadata& wire) {
  SharedMetadata metadata{.user_data = wire.user_data()};
  metadata.tensors.reserve(wire.tensors_size());
  for (const v1::Tensor& tensor : wire.tensors()) {
    metadata.tensors.push_back({tensor.name(),
                                tensor.dtype(),
                                Bytes(tensor.offset_bytes()),
                                {tensor.shape().begin(), tensor.shape().end()},
                                {tensor.strides().begin(), tensor.strides().end()}});
  }
  return metadata;
}

}  // namespace mb
