#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "common/base/size_spec.h"

namespace mb::fuzz {

// Reads an input as a series of choices. Past its end, every byte is zero.
class Choices {
 public:
  explicit Choices(std::string_view input) : rest_(input) {}

  bool done() const { return rest_.empty(); }

  uint8_t Byte() {
    if (rest_.empty()) return 0;
    const auto byte = static_cast<uint8_t>(rest_.front());
    rest_.remove_prefix(1);
    return byte;
  }
  uint32_t Below(size_t count) { return Byte() % count; }
  bool Flag() { return Below(2) != 0; }
  bool Seldom() { return Below(8) == 7; }

  template <typename T>
  T OneOf(std::initializer_list<T> values) {
    return values.begin()[Below(values.size())];
  }

  // One that was seen lately, or zero if there is none.
  template <typename Id>
  Id Recent(const std::vector<Id>& seen) {
    const size_t back = Byte();
    return back < seen.size() ? seen[seen.size() - 1 - back] : Id{};
  }

  // Mostly a multiple of 2 MiB, and otherwise at an edge.
  Bytes Size() {
    const uint64_t byte = Byte();
    if (byte < 240) return MiB(2 * byte);
    return Bytes(
        OneOf<uint64_t>({1, 4096, (2 << 20) - 1, (2 << 20) + 1, uint64_t{1} << 32,
                         uint64_t{1} << 62, uint64_t{1} << 63, ~uint64_t{1}, ~uint64_t{0}}));
  }
  SizeSpec Spec() { return Seldom() ? SizeSpec::Share(Byte() * 4000) : SizeSpec(Size()); }
  std::optional<SizeSpec> MaybeSpec() { return Flag() ? std::optional(Spec()) : std::nullopt; }

  Duration Span() {
    using std::chrono::milliseconds;
    return OneOf<Duration>(
        {{}, milliseconds(1), milliseconds(300), milliseconds(1500), milliseconds(20'000)});
  }

 private:
  std::string_view rest_;
};

}  // namespace mb::fuzz
