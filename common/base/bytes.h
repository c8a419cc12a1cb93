#pragma once

#include <compare>
#include <cstdint>
#include <limits>
#include <string>

namespace mb {

// A byte count. Arithmetic saturates, so a sum never wraps and a difference is never negative.
class Bytes {
 public:
  constexpr Bytes() = default;
  constexpr explicit Bytes(uint64_t count) : count_(count) {}

  static constexpr Bytes Unlimited() { return Bytes(std::numeric_limits<uint64_t>::max()); }

  constexpr uint64_t count() const { return count_; }
  constexpr bool zero() const { return count_ == 0; }
  constexpr bool unlimited() const { return *this == Unlimited(); }

  constexpr Bytes operator+(Bytes other) const {
    const uint64_t sum = count_ + other.count_;
    return sum < count_ ? Unlimited() : Bytes(sum);
  }
  constexpr Bytes operator-(Bytes other) const {
    return Bytes(count_ > other.count_ ? count_ - other.count_ : 0);
  }
  constexpr Bytes operator*(uint64_t factor) const {
    uint64_t product = 0;
    return __builtin_mul_overflow(count_, factor, &product) ? Unlimited() : Bytes(product);
  }
  constexpr Bytes& operator+=(Bytes other) { return *this = *this + other; }
  constexpr Bytes& operator-=(Bytes other) { return *this = *this - other; }

  constexpr bool operator==(const Bytes&) const = default;
  constexpr std::strong_ordering operator<=>(const Bytes& other) const {
    return count_ <=> other.count_;
  }

 private:
  uint64_t count_ = 0;
};

constexpr Bytes KiB(uint64_t n) { return Bytes(n) * (uint64_t{1} << 10); }
constexpr Bytes MiB(uint64_t n) { return Bytes(n) * (uint64_t{1} << 20); }
constexpr Bytes GiB(uint64_t n) { return Bytes(n) * (uint64_t{1} << 30); }

// The size of every segment, a device allocation that the daemon hands out, is a multiple of this.
// The driver packs smaller allocations into one page, and exporting one would expose its
// neighbours.
inline constexpr Bytes kSegmentUnit = MiB(2);

constexpr Bytes RoundDown(Bytes size, Bytes unit) {
  return Bytes(size.count() - size.count() % unit.count());
}

// Returns Unlimited() if the next multiple of `unit` does not fit in 64 bits.
constexpr Bytes RoundUp(Bytes size, Bytes unit) {
  const Bytes down = RoundDown(size, unit);
  return down == size ? size : down + unit;
}

// "0 B", "512 MiB", "1.25 GiB".
std::string FormatBytes(Bytes size);

}  // namespace mb
