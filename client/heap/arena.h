#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "client/heap/free_lists.h"
#include "client/heap/host_array.h"

namespace mb::heap {

struct Range {
  uintptr_t end() const { return address + size; }

  uintptr_t address = 0;
  uint64_t size = 0;
};

// What two ranges have in common. They must have something.
inline Range Overlap(Range a, Range b) {
  const uintptr_t start = std::max(a.address, b.address);
  return {start, std::min(a.end(), b.end()) - start};
}

// A best-fit, coalescing allocator over spans: ranges of addresses that a block may lie anywhere
// in. Blocks merge within a span and never across two. A span is idle when it is one free block.
//
// The free bytes at a kind's frontier, its top, serve only what no other free block can. So a block
// lands in the same place however far the arena has grown, and a workload that has run once fits
// when it is repeated.
//
// The warm path may cache a tiny block rather than free it, which saves merging and splitting it.
// Whatever asks about free blocks or changes spans frees the cached ones first.
//
// Threads: one at a time. The inline methods are the warm path and never allocate host memory.
class Arena {
 public:
  Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // A free block that can serve `size`, or null. Also null when Reserve is due.
  Node* Find(uint64_t size) const {
    if (spare_ == nullptr) [[unlikely]] {
      return nullptr;
    }
    return ShelfOf(KindOf(size)).Find(size);
  }

  // Makes the first `size` bytes of the free block `from` a live block.
  Node* Carve(Node* from, uint64_t size) {
    FreeLists& lists = ShelfOf(from->kind).lists;
    const bool listed = from->role == Role::kFree;
    if (listed) lists.Remove(from);
    Node* block = from;
    if (!listed || from->size != size) {
      block = TakeNode();
      block->address = from->address;
      block->size = size;
      block->kind = from->kind;
      Join(from->before, block);
      Join(block, from);
      from->address += size;
      from->size -= size;
      if (listed) lists.Insert(from);
    }
    block->role = Role::kLive;
    Node*& bucket = Bucket(block->address);
    block->next = bucket;
    bucket = block;
    return block;
  }

  // Makes a cached block of `size` live again, if there is one.
  Node* Uncache(uint64_t size) {
    if (size > kLargestCached) return nullptr;
    Node*& first = cached_[size / kGranule];
    Node* block = first;
    if (block == nullptr) return nullptr;
    first = block->next_cached;
    block->role = Role::kLive;
    --cached_count_;
    return block;
  }
  // Tells whether it has cached the live `block`.
  bool Cache(Node* block) {
    if (block->size > kLargestCached || cached_count_ == kMostCached) return false;
    block->next_cached = std::exchange(cached_[block->size / kGranule], block);
    block->role = Role::kCached;
    block->slow = true;
    ++cached_count_;
    return true;
  }
  void FreeCached() {
    if (cached_count_ != 0) FreeCachedSlow();
  }

  // The link to the live block at `address`, or null.
  Node** FindLive(uintptr_t address) {
    Node** link = Lookup(address);
    return *link != nullptr && (*link)->role == Role::kLive ? link : nullptr;
  }
  // The link to the live or cached block at `address`, which leads to null if there is none.
  Node** Lookup(uintptr_t address) {
    Node** link = &Bucket(address);
    while (*link != nullptr && (*link)->address != address) link = &(*link)->next;
    return link;
  }

  // Frees the block that Lookup found, and returns the free block that it has become part of.
  Node* Free(Node** link) {
    Node* block = *link;
    *link = block->next;
    return Merge(block);
  }

  static bool StartsSpan(const Node* free) { return free->before->role == Role::kEdge; }
  static bool EndsSpan(const Node* free) {
    return free->role == Role::kTop || free->after->role == Role::kEdge;
  }

  // Whether Find would succeed, for a kind or if the two were not kept apart.
  bool HasRoom(Kind kind, uint64_t size);
  bool HasRoom(uint64_t size) { return HasRoom(Kind::kSmall, size) || HasRoom(Kind::kLarge, size); }

  // Makes sure of the host memory for one change of spans and one Carve.
  void Reserve();

  // Adds free bytes for blocks of `kind`, and returns the free block that they are part of. With
  // `join`, they become one span with the spans of that kind that they touch.
  Node* AddSpan(Range range, Kind kind, bool join);
  // The span of `kind` that ends at `end`, now or later, has the top.
  void SetFrontier(Kind kind, uintptr_t end);
  uintptr_t frontier(Kind kind) const { return ShelfOf(kind).frontier; }

  // The free bytes at the end of the span of `kind` that ends at `end`, if there is such a span.
  std::optional<uint64_t> FreeBefore(uintptr_t end, Kind kind) const;
  bool Touches(Range range, Kind kind) const;

  // These take addresses out of the arena: a live block; the idle spans; every free block; the free
  // blocks at the edges of spans, and those of `least` bytes or more that are `wanted`; and the
  // first `most` bytes of the best fit for `size`.
  Range Cut(Node** link);
  void TakeIdleSpans(Kind kind, std::vector<Range>& taken);
  void TakeFreeBlocks(std::vector<Range>& taken);
  void TakeLoose(uint64_t least, const std::function<bool(Range)>& wanted,
                 std::vector<Range>& taken);
  void TakeFit(uint64_t size, uint64_t most, std::vector<Range>& taken);

  std::vector<uintptr_t> LiveAddresses() const;
  bool empty() const { return spans_.empty(); }

 private:
  using Role = Node::Role;

  static constexpr uint64_t kLargestCached = 16 << 10;
  static constexpr uint32_t kMostCached = 1024;

  // The free blocks of one kind.
  struct Shelf {
    Node* Find(uint64_t size) const {
      if (Node* listed = lists.Find(size)) return listed;
      return top != nullptr && top->size >= size ? top : nullptr;
    }

    Node* top = nullptr;
    uintptr_t frontier = 0;
    FreeLists lists;
  };

  // Its edges are never merged away, so merging needs no other check.
  struct Span {
    uintptr_t end() const { return last->address + last->size; }

    Node* first = nullptr;
    Node* last = nullptr;
  };
  using Spans = std::map<uintptr_t, Span>;

  class WithoutTops;

  Shelf& ShelfOf(Kind kind) { return shelves_[static_cast<size_t>(kind)]; }
  const Shelf& ShelfOf(Kind kind) const { return shelves_[static_cast<size_t>(kind)]; }

  // Blocks within the same MiB get neighbouring buckets, so a run of them shares cache lines.
  Node*& Bucket(uintptr_t address) {
    const uint64_t scatter = ((address >> 20) * 0x9e3779b97f4a7c15) >> 32;
    return buckets_[((address >> kGranuleBits) + scatter) & bucket_mask_];
  }

  static void Join(Node* before, Node* after) {
    before->after = after;
    after->before = before;
  }

  Node* TakeNode() {
    Node* node = spare_;
    spare_ = node->next;
    return node;
  }
  void Recycle(Node* node) {
    node->next = spare_;
    spare_ = node;
  }
  // Takes `node` out of its span, for a neighbour to take its bytes over.
  uint64_t Discard(Node* node) {
    Join(node->before, node->after);
    Recycle(node);
    return node->size;
  }

  // Makes `block`, which is in no list or bucket, free.
  Node* Merge(Node* block) {
    FreeLists& lists = ShelfOf(block->kind).lists;
    if (Node* before = block->before; before->role == Role::kFree) {
      lists.Remove(before);
      block->address = before->address;
      block->size += Discard(before);
    }
    Node* after = block->after;
    if (after->role == Role::kTop) {
      after->address = block->address;
      after->size += Discard(block);
      return after;
    }
    if (after->role == Role::kFree) {
      lists.Remove(after);
      block->size += Discard(after);
    }
    block->role = Role::kFree;
    lists.Insert(block);
    return block;
  }

  [[gnu::noinline]] void FreeCachedSlow();
  void AddNodes();
  Node* NewNode(Range range, Kind kind);
  Spans::const_iterator SpanEndingAt(uintptr_t end, Kind kind) const;
  Spans::const_iterator SpanStartingAt(uintptr_t start, Kind kind) const;
  void ListTop(Shelf& shelf);
  void RaiseTop(Kind kind);
  Range Excise(Node* node);
  void TakeEach(const std::vector<Node*>& free, std::vector<Range>& taken);

  Node* spare_ = nullptr;
  HostArray<Node*> buckets_;  // Live and cached blocks by address.
  uint64_t bucket_mask_ = 0;
  uint32_t cached_count_ = 0;
  std::array<Node*, kLargestCached / kGranule + 1> cached_{};  // By granules.
  std::array<Shelf, 2> shelves_;
  Spans spans_;  // By their first address.
  std::vector<HostArray<Node>> slabs_;
  size_t nodes_ = 0;
};

}  // namespace mb::heap
