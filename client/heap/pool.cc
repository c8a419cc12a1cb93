#include "client/heap/pool.h"

#include <algorithm>
#include <utility>

namespace mb::heap {

void Marks::Add(const Mark& mark) {
  if (mark.fence == nullptr) return;
  const auto same = std::find_if(marks_.begin(), marks_.end(),
                                 [&](const Mark& own) { return own.stream_id == mark.stream_id; });
  if (same == marks_.end()) {
    marks_.push_back(mark);
  } else if (same->order < mark.order) {
    *same = mark;
  }
}

void Marks::Add(const Marks& others) {
  for (const Mark& mark : others.marks_) Add(mark);
}

Marks::Progress Marks::Poll(std::optional<uint64_t> own) {
  Progress progress = Progress::kFinished;
  for (auto mark = marks_.begin(); mark != marks_.end();) {
    const absl::StatusOr<bool> passed = mark->fence->Passed();
    if (!passed.ok()) return Progress::kFaulted;
    if (!*passed && mark->stream_id != own) progress = Progress::kRunning;
    mark = *passed ? marks_.erase(mark) : mark + 1;
  }
  return progress;
}

void Marks::Wait() const {
  for (const Mark& mark : marks_) mark.fence->Wait().IgnoreError();
}

void Pool::Add(Piece piece) {
  const auto absorb = [&](Pieces::iterator at) {
    const Piece neighbour = Remove(at);
    if (neighbour.range.size > piece.range.size) piece.kind = neighbour.kind;
    piece.range.address = std::min(piece.range.address, neighbour.range.address);
    piece.range.size += neighbour.range.size;
    piece.marks.Add(neighbour.marks);
  };
  const auto after = by_address_.find(piece.range.end());
  if (after != by_address_.end() && after->second.segment == piece.segment) absorb(after);
  if (auto before = by_address_.lower_bound(piece.range.address); before != by_address_.begin()) {
    const Piece& other = (--before)->second;
    if (other.segment == piece.segment && other.range.end() == piece.range.address) absorb(before);
  }
  by_size_.insert(KeyOf(piece));
  const uintptr_t address = piece.range.address;
  by_address_.emplace(address, std::move(piece));
}

Piece Pool::Remove(Pieces::iterator at) {
  Piece piece = std::move(by_address_.extract(at).mapped());
  by_size_.erase(KeyOf(piece));
  return piece;
}

std::optional<Piece> Pool::Take(Kind kind, uint64_t size,
                                const std::function<bool(Piece&)>& accept) {
  for (auto key = by_size_.lower_bound({kind, size, 0});
       key != by_size_.end() && std::get<Kind>(*key) == kind; ++key) {
    const auto at = by_address_.find(std::get<2>(*key));
    if (accept(at->second)) return Remove(at);
  }
  return std::nullopt;
}

std::vector<Piece> Pool::TakeIf(const std::function<bool(Piece&)>& accept) {
  std::vector<Piece> pieces;
  for (auto next = by_address_.begin(); next != by_address_.end();) {
    if (const auto at = next++; accept(at->second)) pieces.push_back(Remove(at));
  }
  return pieces;
}

Pool::Pieces::iterator Pool::From(uintptr_t address) {
  const auto above = by_address_.upper_bound(address);
  const bool within =
      above != by_address_.begin() && std::prev(above)->second.range.end() > address;
  return within ? std::prev(above) : above;
}

Piece* Pool::At(uintptr_t address) {
  const auto at = From(address);
  return at != by_address_.end() && at->first <= address ? &at->second : nullptr;
}

bool Pool::HasRoom(uint64_t size) const {
  const auto of_kind = [&](Kind kind) {
    const auto key = by_size_.lower_bound({kind, size, 0});
    return key != by_size_.end() && std::get<Kind>(*key) == kind;
  };
  return of_kind(Kind::kSmall) || of_kind(Kind::kLarge);
}

void Pool::KeepRest(Piece& piece, uint64_t size) {
  if (piece.range.size <= size) return;
  Add({{piece.range.address + size, piece.range.size - size},
       piece.kind,
       piece.segment,
       piece.marks});
  piece.range.size = size;
}

std::vector<Range> Pool::TakeAllOf(const Holding& holding) {
  const Range whole = holding.range();
  std::vector<Range> taken;
  for (auto at = From(whole.address); at != by_address_.end() && at->first < whole.end();
       at = From(whole.address)) {
    Piece piece = Remove(at);
    taken.push_back(Overlap(piece.range, whole));
    KeepRest(piece, whole.end() - piece.range.address);
    piece.range.size = taken.back().address - piece.range.address;
    if (piece.range.size != 0) Add(std::move(piece));
  }
  return taken;
}

std::optional<Marks> Pool::IdleBehind(const Holding& holding) {
  const Range whole = holding.range();
  Marks marks;
  uint64_t idle = holding.stranded;
  for (auto at = From(whole.address); at != by_address_.end() && at->first < whole.end(); ++at) {
    idle += Overlap(at->second.range, whole).size;
    marks.Add(at->second.marks);
  }
  return idle == holding.size() ? std::optional(std::move(marks)) : std::nullopt;
}

}  // namespace mb::heap
