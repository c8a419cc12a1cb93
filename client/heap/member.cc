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
  auto account = std::make_shared<Account>();
  account->id = ++last_id;
  account->max = options.max.count();
  account->name = Printable(options.name);
  account->skips_capture_check = options.skip_capture_check;
  if (stream) stream = Canonical(*stream);
  MB_ASSIGN_OR_RETURN(const Heap::Lock lock, heap->Enter());
  MB_RETURN_IF_ERROR(heap->Attach(account, stream));
  return Member(std::move(heap), std::move(account), stream);
}

Member::Member(std::shared_ptr<Heap> heap, std::shared_ptr<Account> account,
               std::optional<stream::Stream> stream)
    : heap_(std::move(heap)),
      account_(std::move(account)),
      lane_(account_->lane),
      stream_(stream) {}

Member::~Member() {
  if (heap_ == nullptr || stream::ExitGuard::Exiting()) return;
  if (const absl::StatusOr<Heap::Lock> lock = heap_->Enter(); lock.ok()) heap_->Detach(*account_);
}

absl::StatusOr<stream::Stream> Member::Choose(std::optional<stream::Stream> named) const {
  if (named) return Canonical(*named);
  if (stream_) return *stream_;
  return absl::InvalidArgumentError("this scope has no stream of its own; name one in the call");
}

absl::StatusOr<void*> Member::Allocate(uint64_t bytes, std::optional<stream::Stream> stream,
                                       Duration wait) const {
  MB_ASSIGN_OR_RETURN(stream::Stream chosen, Choose(stream));
  if (stream_ && chosen != *stream_) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "member %d allocates on stream %p, not on %p; attach that one too, or use a scope",
        account_->id, *stream_, chosen));
  }
  if (void* block = TryAllocate(bytes)) return block;
  return heap_->AllocateSlow(bytes, chosen, account_.get(), wait);
}

absl::Status Member::Free(void* block, std::optional<stream::Stream> stream) const {
  if (block == nullptr) return absl::OkStatus();
  MB_ASSIGN_OR_RETURN(stream::Stream chosen, Choose(stream));
  return heap_->Free(block, chosen);
}

absl::Status Member::BeginCapture() const {
  MB_ASSIGN_OR_RETURN(const Heap::Lock lock, heap_->Enter());
  return lane_ != nullptr ? heap_->BeginCapture(*lane_) : absl::OkStatus();
}

absl::Status Member::EndCapture(stream::Graph graph) const {
  MB_ASSIGN_OR_RETURN(const Heap::Lock lock, heap_->Enter());
  return lane_ != nullptr ? heap_->EndCapture(*lane_, graph) : absl::OkStatus();
}

MemberReport Member::Report() const {
  if (heap_->origin_.inherited()) return {};
  const std::lock_guard lock(heap_->mutex_);
  return Heap::ReportOn(*account_);
}

}  // namespace mb::heap
