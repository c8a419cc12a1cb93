#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "client/heap/arena/arena.h"
#include "client/heap/segment_source.h"
#include "common/base/status_macros.h"

namespace mb::test {

// A SegmentSource that grants segments or chunks up to a cap, with addresses but no memory behind
// them. Segments and ranges lie next to each other and their addresses are used again, as the
// driver's are. It fails the test if the heap misuses one.
class FakeSource final : public heap::SegmentSource, public heap::ChunkSpace {
 public:
  explicit FakeSource(bool chunked) : chunked_(chunked) {}

  absl::Status Serve(heap::PendingAllocation& allocation, Duration) override {
    bool refused = false;
    MB_ASSIGN_OR_RETURN(heap::PlacementResult result, allocation.Place(refused));
    while (const auto* growth = std::get_if<heap::GrowthRequest>(&result)) {
      const bool denied = growth->has_fallback && !refused && busy && busy();
      std::vector<heap::Segment> granted = denied ? std::vector<heap::Segment>() : Grant(*growth);
      if (granted.empty() && std::exchange(refused, true)) {
        return absl::ResourceExhaustedError("the cap is reached");
      }
      if (!granted.empty() && before_adopt) before_adopt();
      MB_ASSIGN_OR_RETURN(result,
                          granted.empty() ? allocation.Place(true) : allocation.Adopt(granted));
    }
    const auto* refusal = std::get_if<heap::LimitRefusal>(&result);
    if (refusal == nullptr) return absl::OkStatus();
    const std::lock_guard lock(mutex_);
    last_refusal = *refusal;
    return absl::ResourceExhaustedError(refusal->message);
  }

  absl::Status Unmap(std::byte* base, Bytes size) override {
    const heap::Range range{reinterpret_cast<uintptr_t>(base), size.count()};
    for (const heap::Range piece : PiecesOf(range)) {
      if (on_unmap) on_unmap(piece);
    }
    const std::lock_guard lock(mutex_);
    ++calls_;
    MB_RETURN_IF_ERROR(unmap_fault);
    for (uintptr_t at = range.address; at != range.end();) {
      const auto node = mapped_.extract(at);
      EXPECT_TRUE(node && at + node.mapped().size.count() <= range.end()) << "not whole segments";
      if (!node) break;
      at += node.mapped().size.count();
      --granted_.at(node.mapped().id);
      if (node.mapped().base == reinterpret_cast<std::byte*>(node.key())) {
        EXPECT_EQ(granted_.at(node.mapped().id), 0) << "an alias outlasts its chunk";
      }
    }
    return absl::OkStatus();
  }

  absl::Status Release(const std::vector<heap::Segment>& segments, heap::ReturnTo) override {
    std::unique_lock lock(mutex_);
    ++calls_;
    for (const heap::Segment& segment : segments) {
      const auto node = granted_.extract(segment.id);
      EXPECT_TRUE(node && node.mapped() == 0) << "not granted, or still mapped";
      held_ -= segment.size;
    }
    const std::function<void()> then = std::exchange(after_next_release, nullptr);
    lock.unlock();
    if (then) then();
    return absl::OkStatus();
  }

  Bytes limit() const override { return cap; }
  heap::ChunkSpace* chunk_space() override { return chunked_ ? this : nullptr; }

  absl::StatusOr<std::byte*> Reserve(Bytes size) override {
    const std::lock_guard lock(mutex_);
    if (size > largest_range) return absl::InternalError("no addresses");
    const uintptr_t base = FirstGap(ranges_, size);
    ranges_[base].size = size;
    return reinterpret_cast<std::byte*>(base);
  }

  absl::Status Unreserve(std::byte* base, Bytes size) override {
    const std::lock_guard lock(mutex_);
    const auto start = reinterpret_cast<uintptr_t>(base);
    EXPECT_EQ(mapped_.lower_bound(start), mapped_.lower_bound(start + size.count()));
    EXPECT_EQ(ranges_.at(start).size, size);
    ranges_.erase(start);
    return absl::OkStatus();
  }

  absl::Status Map(std::byte* base, std::span<const heap::Segment> run) override {
    const std::lock_guard lock(mutex_);
    ++calls_;
    MB_RETURN_IF_ERROR(map_fault);
    auto at = reinterpret_cast<uintptr_t>(base);
    const uintptr_t end = at + heap::TotalSize(run);
    EXPECT_GE(EndOfLastBefore(ranges_, at + 1), end) << "not within one range";
    EXPECT_LE(EndOfLastBefore(mapped_, end), at) << "over another chunk";
    for (heap::Segment chunk : run) {
      EXPECT_EQ(granted_.at(chunk.id)++ > 0, chunk.base != nullptr) << "mapped twice by mistake";
      if (chunk.base == nullptr) chunk.base = reinterpret_cast<std::byte*>(at);
      mapped_[std::exchange(at, at + chunk.size.count())] = chunk;
    }
    return absl::OkStatus();
  }

  absl::Status AwaitDevice() override { return on_await_device(); }

  Bytes held() { return Locked(held_); }
  Bytes peak() { return Locked(peak_); }
  // How many calls so far stand for an RPC or a driver call.
  uint64_t calls() { return Locked(calls_); }
  size_t ranges() { return Locked(ranges_).size(); }
  Bytes addresses() {
    Bytes total;
    for (const auto& [base, range] : Locked(ranges_)) total += range.size;
    return total;
  }

  // Whether one segment, or chunks without a gap, contain the range.
  bool Covers(uintptr_t address, uint64_t size) {
    const std::lock_guard lock(mutex_);
    uintptr_t end = EndOfLastBefore(mapped_, address + 1);
    while (chunked_ && end > address && end < address + size && mapped_.contains(end)) {
      end += mapped_[end].size.count();
    }
    return address + size <= end;
  }

  // The memory behind a range, by the addresses at which its chunks were mapped first.
  std::vector<heap::Range> PiecesOf(heap::Range range) {
    const std::lock_guard lock(mutex_);
    std::vector<heap::Range> pieces;
    for (auto at = std::prev(mapped_.upper_bound(range.address));
         at != mapped_.end() && at->first < range.end(); ++at) {
      heap::Range piece = heap::Overlap(range, {at->first, at->second.size.count()});
      piece.address += reinterpret_cast<uintptr_t>(at->second.base) - at->first;
      if (!pieces.empty() && pieces.back().end() == piece.address) {
        pieces.back().size += piece.size;
      } else {
        pieces.push_back(piece);
      }
    }
    return pieces;
  }

  Bytes cap = GiB(256);
  Bytes largest_range = Bytes::Unlimited();
  absl::Status map_fault;
  absl::Status unmap_fault;
  std::function<bool()> busy;  // Whether there is room only for a request that waits.
  std::function<void()> before_adopt;
  std::function<void()> after_next_release;
  std::function<void(heap::Range)> on_unmap;
  std::function<absl::Status()> on_await_device;
  heap::LimitRefusal last_refusal;

 private:
  using ByAddress = std::map<uintptr_t, heap::Segment>;

  template <typename Value>
  Value Locked(const Value& value) {
    const std::lock_guard lock(mutex_);
    return value;
  }

  static uintptr_t EndOfLastBefore(const ByAddress& all, uintptr_t address) {
    auto after = all.lower_bound(address);
    if (after == all.begin()) return 0;
    --after;
    return after->first + after->second.size.count();
  }

  static uintptr_t FirstGap(const ByAddress& all, Bytes size) {
    uintptr_t base = uintptr_t{1} << 40;
    for (const auto& [start, one] : all) {
      if (base + size.count() <= start) break;
      base = start + one.size.count();
    }
    return base;
  }

  // Nothing if there is no room.
  std::vector<heap::Segment> Grant(const heap::GrowthRequest& growth) {
    const std::lock_guard lock(mutex_);
    ++calls_;
    const Bytes size = held_ + growth.preferred <= cap ? growth.preferred : growth.needed;
    if (held_ + size > cap) return {};
    std::vector<heap::Segment> segments;
    for (const Bytes each : chunked_ ? growth.chunks : std::vector{size}) {
      heap::Segment& segment =
          segments.emplace_back(heap::Segment{ChargeId{++last_id_}, nullptr, each});
      granted_[segment.id] = chunked_ ? 0 : 1;
      if (chunked_) continue;
      const uintptr_t base = FirstGap(mapped_, size);
      segment.base = reinterpret_cast<std::byte*>(base);
      mapped_[base] = segment;
    }
    EXPECT_EQ(Bytes(heap::TotalSize(segments)), size);
    peak_ = std::max(peak_, held_ += size);
    return segments;
  }

  const bool chunked_;
  std::mutex mutex_;
  std::map<ChargeId, int> granted_;  // How often each is mapped.
  ByAddress mapped_;                 // A segment's `base` is where it was mapped first.
  ByAddress ranges_;
  uint64_t last_id_ = 0;
  uint64_t calls_ = 0;
  Bytes held_;
  Bytes peak_;
};

}  // namespace mb::test
