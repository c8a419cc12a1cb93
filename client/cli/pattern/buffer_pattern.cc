#include "client/cli/pattern/buffer_pattern.h"

#include <unistd.h>

#include <algorithm>
#include <span>

#include "absl/strings/str_format.h"
#include "common/base/bytes.h"
#include "common/base/status_macros.h"

namespace mb::cli {
namespace {

// A segment is whole pages, so rounding up stays inside it.
constexpr uint64_t WordsIn(Bytes size) {
  return RoundUp(size, Bytes(sizeof(uint32_t))).count() / sizeof(uint32_t);
}

// Different for every buffer, so that two which overlap cannot both pass.
uint32_t SeedOf(const membroker::Buffer& buffer) {
  return PatternWord(static_cast<uint32_t>(getpid()), buffer.id());
}

// Calls `visit(words, seed)` for the whole first 64 MiB, and for a page of each later 2 MiB.
template <typename Visit>
void VisitHostWords(const membroker::Buffer& buffer, Visit visit) {
  const std::span words(static_cast<uint32_t*>(buffer.data()), WordsIn(Bytes(buffer.size())));
  for (uint64_t first = 0; first < words.size(); first += WordsIn(kSegmentUnit)) {
    const uint64_t length = WordsIn(first < WordsIn(MiB(64)) ? kSegmentUnit : KiB(4));
    visit(words.subspan(first, std::min(length, words.size() - first)),
          PatternWord(SeedOf(buffer), first));
  }
}

CUdeviceptr AddressOf(const membroker::Buffer& buffer) {
  return reinterpret_cast<CUdeviceptr>(buffer.data());
}

}  // namespace

absl::StatusOr<CUcontext> RetainContext(const Driver& driver, int ordinal) {
  CUdevice device = 0;
  MB_RETURN_IF_ERROR(driver.Check(driver.DeviceGet(&device, ordinal), "cuDeviceGet"));
  CUcontext context = nullptr;
  MB_RETURN_IF_ERROR(
      driver.Check(driver.PrimaryCtxRetain(&context, device), "cuDevicePrimaryCtxRetain"));
  return context;
}

BufferPattern::BufferPattern(const membroker::Client& client, int device) {
  const membroker::DeviceInfo info = client.GetDevice(device);
  if (info.backend == MEMBROKER_BACKEND_HOST) return;
  ordinal_ = client.FindDevice(info.uuid);
  PrepareGpu().IgnoreError();  // Fill tries again, when a full device may have made room.
}

absl::Status BufferPattern::PrepareGpu() {
  if (kernels_) return absl::OkStatus();
  MB_ASSIGN_OR_RETURN(driver_, Driver::Load());
  if (context_ == nullptr) {
    MB_ASSIGN_OR_RETURN(context_, RetainContext(*driver_, *ordinal_));
  }
  const ScopedContext scope(*driver_, context_);
  MB_ASSIGN_OR_RETURN(kernels_, PatternKernels::Load(*driver_));
  return absl::OkStatus();
}

absl::Status BufferPattern::Fill(const membroker::Buffer& buffer) {
  if (!ordinal_) {
    VisitHostWords(buffer, FillPattern);
    return absl::OkStatus();
  }
  MB_RETURN_IF_ERROR(PrepareGpu());
  const ScopedContext scope(*driver_, context_);
  MB_RETURN_IF_ERROR(
      kernels_->Fill(AddressOf(buffer), WordsIn(Bytes(buffer.size())), SeedOf(buffer), nullptr));
  return driver_->Check(driver_->StreamSynchronize(nullptr), "cuStreamSynchronize");
}

absl::Status BufferPattern::Verify(const membroker::Buffer& buffer) {
  uint64_t wrong = 0;
  if (ordinal_) {
    MB_RETURN_IF_ERROR(PrepareGpu());
    const ScopedContext scope(*driver_, context_);
    MB_ASSIGN_OR_RETURN(wrong, kernels_->Verify(AddressOf(buffer), WordsIn(Bytes(buffer.size())),
                                                SeedOf(buffer), nullptr));
  } else {
    VisitHostWords(buffer, [&](std::span<const uint32_t> words, uint32_t seed) {
      wrong += VerifyPattern(words, seed);
    });
  }
  if (wrong == 0) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrFormat("the memory changed while it was held: %d words of %s are wrong", wrong,
                      FormatBytes(Bytes(buffer.size()))));
}

}  // namespace mb::cli
