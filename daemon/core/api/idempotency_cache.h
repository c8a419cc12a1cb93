#pragma once

#include <algorithm>
#include <optional>
#include <span>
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

  std::optional<Receipt> Find(RequestId id) const {
    const size_t place = PlaceOf(id);
    if (place == ids_.size()) return std::nullopt;
    return Unpack(kinds_[place], DetailsBefore(place));
  }

  void Keep(RequestId id, const Receipt& receipt) {
    if (Raw(id) == 0) return;
    if (const size_t place = PlaceOf(id); place < ids_.size()) Erase(place);
    if (ids_.size() == kKept) Erase(0);
    const bool refused = receipt.kind == Receipt::Kind::kRefused;
    const Details details{
        receipt.subject,
        refused ? Duration(receipt.arrival.time_since_epoch()).count() : receipt.size.count()};
    const bool has_details = details != Details();
    // A kind from a newer daemon's journal stays unknown.
    kinds_.push_back({static_cast<uint8_t>(std::min(Raw(receipt.kind), 127U)), has_details});
    ids_.push_back(id);
    if (has_details) details_.push_back(details);
    highest_ = std::max(highest_, id);
  }

  // Calls `visit(id, receipt)`, oldest first.
  template <typename Visit>
  void ForEach(Visit visit) const {
    size_t details_before = 0;
    for (size_t place = 0; place < ids_.size(); ++place) {
      visit(ids_[place], Unpack(kinds_[place], details_before));
      details_before += kinds_[place].has_details;
    }
  }

 private:
  // Receipts are the largest part of what a long-running client costs the daemon, so they are
  // packed. Most only say that a request was done, and have no details.
  struct PackedKind {
    uint8_t kind : 7;
    bool has_details : 1;
  };
  struct Details {
    bool operator==(const Details&) const = default;

    uint64_t subject = 0;
    uint64_t size_or_arrival = 0;
  };

  // The number of receipts if there is none for `id`.
  size_t PlaceOf(RequestId id) const {
    if (Raw(id) == 0 || id > highest_) return ids_.size();
    return std::ranges::find(ids_, id) - ids_.begin();
  }

  ptrdiff_t DetailsBefore(size_t place) const {
    return std::ranges::count_if(std::span(kinds_).first(place),
                                 [](PackedKind one) { return one.has_details; });
  }

  Receipt Unpack(PackedKind packed, size_t details_before) const {
    const Details details = packed.has_details ? details_[details_before] : Details();
    Receipt receipt{Receipt::Kind{packed.kind}, details.subject};
    if (receipt.kind == Receipt::Kind::kRefused) {
      receipt.arrival = Instant(Duration(details.size_or_arrival));
    } else {
      receipt.size = Bytes(details.size_or_arrival);
    }
    return receipt;
  }

  void Erase(size_t place) {
    if (kinds_[place].has_details) details_.erase(details_.begin() + DetailsBefore(place));
    ids_.erase(ids_.begin() + static_cast<ptrdiff_t>(place));
    kinds_.erase(kinds_.begin() + static_cast<ptrdiff_t>(place));
  }

  // Oldest first.
  std::vector<RequestId> ids_;
  std::vector<PackedKind> kinds_;
  std::vector<Details> details_;  // Only for the receipts that have some.
  RequestId highest_{};           // Clients mostly count up, so a new id needs no search.
};

}  // namespace mb::core
