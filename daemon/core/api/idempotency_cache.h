#pragma once

#include <algorithm>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/clock.h"
#include "common/base/ids.h"

// Remembers the outcomes of a client's recent requests, so that a retry does not act twice.
namespace mb::core {

// The outcome of one of a client's recent requests. A client repeats a request whose reply was
// lost, and the receipt lets the core answer that retry without acting twice.
struct Receipt {
  enum class Kind : uint32_t {
    kDone,     // It took effect. `subject` is the reuse hold that it began, if any.
    kGrown,    // It added `size` bytes to the reservation `subject`.
    kRefused,  // It was refused. A retry queues as if it had come at `arrival`.
    kUndone,   // The client gave its grant back, or gave the request up.
  };

  Kind kind = Kind::kDone;
  uint64_t subject = 0;
  Bytes size;
  Instant arrival{};
};

// The receipts of a client's latest kKept requests, by request id. A grant needs no receipt while
// its charges live, because Client::grants remembers it.
class IdempotencyCache {
 public:
  static constexpr size_t kKept = 256;

  Receipt* Find(RequestId id) {
    if (Raw(id) == 0 || id > highest_) return nullptr;
    const auto found = std::find(ids_.begin(), ids_.end(), id);
    return found == ids_.end() ? nullptr : &receipts_[found - ids_.begin()];
  }

  void Keep(RequestId id, const Receipt& receipt) {
    if (Raw(id) == 0) return;
    if (Receipt* earlier = Find(id)) {
      *earlier = receipt;
    } else if (ids_.size() < kKept) {
      ids_.push_back(id);
      receipts_.push_back(receipt);
    } else {
      ids_[oldest_] = id;
      receipts_[oldest_] = receipt;
      oldest_ = (oldest_ + 1) % kKept;
    }
    highest_ = std::max(highest_, id);
  }

  // Calls `visit(id, receipt)`, oldest first.
  template <typename Visit>
  void ForEach(Visit visit) const {
    for (size_t age = 0; age < ids_.size(); ++age) {
      const size_t place = (oldest_ + age) % ids_.size();
      visit(ids_[place], receipts_[place]);
    }
  }

 private:
  std::vector<RequestId> ids_;
  std::vector<Receipt> receipts_;
  size_t oldest_ = 0;
  RequestId highest_{};  // Clients mostly count up, so a new id needs no search.
};

}  // namespace mb::core
