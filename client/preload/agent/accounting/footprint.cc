#include "client/preload/agent/accounting/footprint.h"

#include <algorithm>

namespace mb::preload {
namespace {

uint64_t BitsPerElement(const CUDA_ARRAY3D_DESCRIPTOR& shape) {
  const auto within = [&](CUarray_format first, CUarray_format last) {
    return shape.Format >= first && shape.Format <= last;
  };
  if (within(CU_AD_FORMAT_BC1_UNORM, CU_AD_FORMAT_BC1_UNORM_SRGB) ||
      within(CU_AD_FORMAT_BC4_UNORM, CU_AD_FORMAT_BC4_SNORM)) {
    return 4;
  }
  if (within(CU_AD_FORMAT_BC2_UNORM, CU_AD_FORMAT_BC7_UNORM_SRGB)) return 8;
  if (shape.Format == CU_AD_FORMAT_NV12) return 12;

  uint64_t channel = 16;  // Also an upper bound for the other video formats.
  if (shape.Format == CU_AD_FORMAT_UNSIGNED_INT8 || shape.Format == CU_AD_FORMAT_SIGNED_INT8 ||
      within(CU_AD_FORMAT_UNORM_INT8X1, CU_AD_FORMAT_UNORM_INT8X4) ||
      within(CU_AD_FORMAT_SNORM_INT8X1, CU_AD_FORMAT_SNORM_INT8X4)) {
    channel = 8;
  } else if (shape.Format == CU_AD_FORMAT_UNSIGNED_INT32 ||
             shape.Format == CU_AD_FORMAT_SIGNED_INT32 || shape.Format == CU_AD_FORMAT_FLOAT) {
    channel = 32;
  }
  return channel * shape.NumChannels;
}

}  // namespace

Bytes Footprint(Bytes size) { return RoundUp(size, size > MiB(1) ? kSegmentUnit : Bytes(512)); }

Bytes LikelyPitch(Bytes width) { return RoundUp(width, Bytes(512)); }

Bytes ArrayFootprint(const CUDA_ARRAY3D_DESCRIPTOR& shape, unsigned levels) {
  if ((shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) != 0) return {};
  const bool layered = (shape.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) != 0;
  Bytes bits;
  for (unsigned level = 0; level < std::clamp(levels, 1U, 64U); ++level) {
    const uint64_t width = std::max<uint64_t>(shape.Width >> level, 1);
    const uint64_t height = std::max<uint64_t>(shape.Height >> level, 1);
    const uint64_t depth = std::max<uint64_t>(layered ? shape.Depth : shape.Depth >> level, 1);
    bits += Bytes(BitsPerElement(shape)) * width * height * depth;
    if (width == 1 && height == 1 && (layered || depth == 1)) break;
  }
  return Footprint(Bytes(bits.count() / 8));
}

}  // namespace mb::preload
