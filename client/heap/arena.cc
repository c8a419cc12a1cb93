#include "client/heap/arena.h"

#include <algorithm>
#include <utility>

namespace mb::heap {
namespace {

constexpr size_t kFirstNodes = 256;
constexpr size_t kFirstBuckets = 4096;
// The two tops as free blocks, a span's edges and its block, and the block carved from that.
constexpr int kReservedNodes = 6;

}  // namespace

// While this exists, the tops and the cached blocks are ordinary free blocks, and spans may be
// changed.
class Arena::WithoutTops {
 public:
  explicit WithoutTops(Arena& arena) : arena_(arena) {
    arena_.FreeCached();
    arena_.Reserve();
    for (Shelf& shelf : arena_.shelves_) arena_.ListTop(shelf);
  }
  WithoutTops(const WithoutTops&) = delete;
  WithoutTops& operator=(const WithoutTops&) = delete;
  ~WithoutTops() {
    for (const Kind kind : {Kind::kSmall, Kind::kLarge}) arena_.RaiseTop(kind);
  }

 private:
  Arena& arena_;
};

Arena::Arena() { AddNodes(); }

void Arena::Reserve() {
  int spare = 0;
  for (const Node* node = spare_; node != nullptr && spare < kReservedNodes; node = node->next) {
    ++spare;
  }
  if (spare < kReservedNodes) AddNodes();
}

// Doubles the nodes and the buckets. If that throws, nothing has changed.
void Arena::AddNodes() {
  const size_t added = std::max(nodes_, kFirstNodes);
  const size_t buckets = std::max(2 * (nodes_ + added), kFirstBuckets);
  HostArray<Node*> old = MakeHostArray<Node*>(buckets);
  Node* slab = slabs_.emplace_back(MakeHostArray<Node>(added)).get();
  for (size_t i = added; i-- > 0;) Recycle(&slab[i]);
  nodes_ += added;

  old.swap(buckets_);
  const size_t old_mask = std::exchange(bucket_mask_, buckets - 1);
  for (size_t i = 0; old != nullptr && i <= old_mask; ++i) {
    Node* node = old[i];
    while (node != nullptr) {
      Node*& bucket = Bucket(node->address);
      Node* rest = std::exchange(node->next, bucket);
      bucket = node;
      node = rest;
    }
  }
}

void Arena::FreeCachedSlow() {
  for (Node*& first : cached_) {
    while (first != nullptr) Free(Lookup(std::exchange(first, first->next_cached)->address));
  }
  cached_count_ = 0;
}

bool Arena::HasRoom(Kind kind, uint64_t size) {
  FreeCached();
  return ShelfOf(kind).Find(size) != nullptr;
}

Node* Arena::NewNode(Range range, Kind kind) {
  Node* node = TakeNode();
  *node = {.address = range.address, .size = range.size, .kind = kind};
  return node;
}

Arena::Spans::const_iterator Arena::SpanEndingAt(uintptr_t end, Kind kind) const {
  auto span = spans_.lower_bound(end);
  if (span == spans_.begin()) return spans_.end();
  --span;
  return span->second.end() == end && span->second.first->kind == kind ? span : spans_.end();
}

Arena::Spans::const_iterator Arena::SpanStartingAt(uintptr_t start, Kind kind) const {
  const auto span = spans_.find(start);
  return span != spans_.end() && span->second.first->kind == kind ? span : spans_.end();
}

void Arena::ListTop(Shelf& shelf) {
  Node* top = std::exchange(shelf.top, nullptr);
  if (top == nullptr) return;
  top->role = Role::kEdge;
  if (top->size == 0) return;
  Node* block = NewNode({top->address, top->size}, top->kind);
  Join(top->before, block);
  Join(block, top);
  top->address += std::exchange(top->size, 0);
  Merge(block);
}

void Arena::RaiseTop(Kind kind) {
  Shelf& shelf = ShelfOf(kind);
  const auto span = SpanEndingAt(shelf.frontier, kind);
  if (span == spans_.end()) return;
  Node* top = shelf.top = span->second.last;
  top->role = Role::kTop;
  if (Node* before = top->before; before->role == Role::kFree) {
    shelf.lists.Remove(before);
    top->address = before->address;
    top->size = Discard(before);
  }
}

void Arena::SetFrontier(Kind kind, uintptr_t end) {
  const WithoutTops changing(*this);
  ShelfOf(kind).frontier = end;
}

Node* Arena::AddSpan(Range range, Kind kind, bool join) {
  Node* block = nullptr;
  Node* after = nullptr;
  {
    const WithoutTops changing(*this);
    const auto below = join ? SpanEndingAt(range.address, kind) : spans_.end();
    const auto above = join ? SpanStartingAt(range.end(), kind) : spans_.end();
    const bool joins_below = below != spans_.end();
    const bool joins_above = above != spans_.end();
    Span& span = spans_[joins_below ? below->first : range.address];
    block = NewNode(range, kind);
    if (joins_below) {
      Join(span.last->before, block);
      Recycle(span.last);
    } else {
      Join(span.first = NewNode({range.address}, kind), block);
    }
    if (joins_above) {
      Join(block, above->second.first->after);
      Recycle(above->second.first);
      span.last = above->second.last;
      spans_.erase(above);
    } else {
      Join(block, span.last = NewNode({range.end()}, kind));
    }
    after = Merge(block)->after;
  }
  return after->role == Role::kTop ? after : block;
}

std::optional<uint64_t> Arena::FreeBefore(uintptr_t end, Kind kind) const {
  const auto span = SpanEndingAt(end, kind);
  if (span == spans_.end()) return std::nullopt;
  const Node* last = span->second.last;
  return last->before->role == Role::kFree ? last->before->size : last->size;
}

bool Arena::Touches(Range range, Kind kind) const {
  return SpanEndingAt(range.address, kind) != spans_.end() ||
         SpanStartingAt(range.end(), kind) != spans_.end();
}

// Leaves what was before `node` and what was after it as separate spans.
Range Arena::Excise(Node* node) {
  Reserve();
  const Range range{node->address, node->size};
  const auto below = std::prev(spans_.upper_bound(range.address));
  Node* last = below->second.last;
  if (node->after == last) {
    Recycle(last);
  } else {
    Span& above = spans_[range.end()];
    above = {NewNode({range.end()}, node->kind), last};
    Join(above.first, node->after);
  }
  if (node->before == below->second.first) {
    Recycle(node->before);
    spans_.erase(below);
  } else {
    Join(node->before, below->second.last = NewNode({range.address}, node->kind));
  }
  Recycle(node);
  return range;
}

Range Arena::Cut(Node** link) {
  Node* block = *link;
  // Reserving may move the buckets, and with them `link`.
  const WithoutTops changing(*this);
  *Lookup(block->address) = block->next;
  return Excise(block);
}

void Arena::TakeEach(const std::vector<Node*>& free, std::vector<Range>& taken) {
  taken.reserve(taken.size() + free.size());
  for (Node* node : free) {
    ShelfOf(node->kind).lists.Remove(node);
    taken.push_back(Excise(node));
  }
}

void Arena::TakeIdleSpans(Kind kind, std::vector<Range>& taken) {
  const WithoutTops changing(*this);
  std::vector<Node*> idle;
  for (const auto& [start, span] : spans_) {
    Node* node = span.first->after;
    if (node->role == Role::kFree && node->kind == kind && EndsSpan(node)) idle.push_back(node);
  }
  TakeEach(idle, taken);
}

void Arena::TakeFreeBlocks(std::vector<Range>& taken) {
  TakeLoose(
      kGranule, [](Range) { return true; }, taken);
}

void Arena::TakeLoose(uint64_t least, const std::function<bool(Range)>& wanted,
                      std::vector<Range>& taken) {
  const WithoutTops changing(*this);
  std::vector<Node*> loose;
  for (const auto& [start, span] : spans_) {
    Node* first = span.first->after;
    Node* last = span.last->before;
    if (first->role == Role::kFree) loose.push_back(first);
    if (last->role == Role::kFree && last != first) loose.push_back(last);
  }
  for (const Shelf& shelf : shelves_) {
    shelf.lists.ForEachFrom(least, [&](Node* node) {
      if (!StartsSpan(node) && !EndsSpan(node) && wanted({node->address, node->size})) {
        loose.push_back(node);
      }
    });
  }
  TakeEach(loose, taken);
}

void Arena::TakeFit(uint64_t size, uint64_t most, std::vector<Range>& taken) {
  Reserve();
  Node* from = Find(size);
  if (from == nullptr) return;
  taken.push_back(Cut(Lookup(Carve(from, std::min(from->size, most))->address)));
}

std::vector<uintptr_t> Arena::LiveAddresses() const {
  std::vector<uintptr_t> addresses;
  for (size_t i = 0; i <= bucket_mask_; ++i) {
    for (const Node* node = buckets_[i]; node != nullptr; node = node->next) {
      if (node->role == Role::kLive) addresses.push_back(node->address);
    }
  }
  return addresses;
}

}  // namespace mb::heap
