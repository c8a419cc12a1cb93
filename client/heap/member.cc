#include "client/heap/member.h"

#include <atomic>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::heap {
namespace {

constexpr size_t kLongestName = 128;

}  // namespace

absl::StatusOr<Member> Member::Open(std::shared_ptr<Heap> heap,
                                    std::optional<stream::Stream> stream,
                                    const MemberOptions& options) {
  if (options.name.size() > kLongestName) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the name %s is too long; use at most %d bytes", Quote(options.name), kLongestName));
  }
  static std::atomic<uint64_t> last_id = 0;
  auto state = std::make_shared<MemberState>();
  state->id = ++last_id;
  state->max = options.max.count();
  state->name = Printable(options.name);
  state->skips_capture_check = options.skip_capture_check;
  if (stream) stream = Canonical(*stream);
  MB_ASSIGN_OR_RETURN(const Heap::Lock lock, heap->LockIfUsable());
  MB_RETURN_IF_ERROR(heap->Attach(state, stream));
  return Member(std::move(heap), std::move(state), stream);
}

Member::Member(std::shared_ptr<Heap> heap, std::shared_ptr<MemberState> state,
               std::optional<stream::Stream> stream)
    : heap_(std::move(heap)), state_(std::move(state)), cache_(state_->cache), stream_(stream) {}

Member::~Member() {
  if (heap_ == nullptr || stream::ExitGuard::Exiting()) return;
  if (const absl::StatusOr<Heap::Lock> lock = heap_->LockIfUsable(); lock.ok()) {
    heap_->Detach(*state_);
  }
}

absl::StatusOr<stream::Stream> Member::StreamForCall(std::optional<stream::Stream> named) const {
  if (named) return Canonical(*named);
  if (stream_) return *stream_;
  return absl::InvalidArgumentError("this scope has no stream of its own; name one in the call");
}

bool Member::IsScopeOnUnattached(stream::Stream stream) const {
  return cache_ == nullptr && !heap_->fork_detector_.inherited() &&
         heap_->caches_.GuessAttached(stream) == nullptr;
}

absl::StatusOr<void*> Member::Allocate(uint64_t bytes, std::optional<stream::Stream> stream,
                                       Duration wait) const {
  MB_ASSIGN_OR_RETURN(stream::Stream chosen, StreamForCall(stream));
  if (stream_ && chosen != *stream_) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "member %d allocates on stream %p, not on %p; attach that one too, or use a scope",
        state_->id, *stream_, chosen));
  }
  if (void* block = IsScopeOnUnattached(chosen)
                        ? heap_->TryAllocateUnattached(bytes, chosen, state_.get())
                        : TryAllocate(bytes)) {
    return block;
  }
  return heap_->AllocateSlow(bytes, chosen, state_.get(), wait);
}

absl::Status Member::Free(void* block, std::optional<stream::Stream> stream) const {
  if (block == nullptr) return absl::OkStatus();
  MB_ASSIGN_OR_RETURN(stream::Stream chosen, StreamForCall(stream));
  if (IsScopeOnUnattached(chosen) && heap_->TryFreeUnattached(block, chosen, /*of_scope=*/true)) {
    return absl::OkStatus();
  }
  return heap_->Free(block, chosen);
}

absl::Status Member::BeginCapture() const {
  MB_ASSIGN_OR_RETURN(const Heap::Lock lock, heap_->LockIfUsable());
  return cache_ != nullptr ? heap_->BeginCapture(*cache_) : absl::OkStatus();
}

absl::Status Member::EndCapture(stream::Graph graph) const {
  MB_ASSIGN_OR_RETURN(const Heap::Lock lock, heap_->LockIfUsable());
  return cache_ != nullptr ? heap_->EndCapture(*cache_, graph) : absl::OkStatus();
}

MemberReport Member::Report() const {
  if (heap_->fork_detector_.inherited()) return {};
  const std::lock_guard lock(heap_->mutex_);
  return Heap::ReportFor(*state_);
}

}  // namespace mb::heap
