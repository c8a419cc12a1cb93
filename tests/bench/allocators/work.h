#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "client/trace/trace.h"

// Work that no trace file holds. It is seeded, so every contender gets the same.
namespace mb::bench {

using Steps = std::vector<trace::Step>;

// The allocations and frees of `count` blocks from the middle of a trace.
trace::Trace Excerpt(const trace::Trace& whole, uint64_t count);

// Live blocks on one stream, of which one at a time is freed and replaced by one of a random size.
class Churn {
 public:
  enum class Pattern {
    kOldest,  // The oldest block.
    kSome,    // A random one of 10,000, which are spread evenly among the rest.
    kAny,     // A random one of all.
  };

  // Sizes are from 256 bytes to `256 << doublings`, evenly over the powers of two. For kSome,
  // `blocks` is a multiple of 10,000.
  Churn(uint32_t blocks, int doublings, uint32_t stream, Pattern pattern);

  // Each result continues the one before.
  Steps Fill();
  Steps Replace(uint32_t count);
  Steps Empty() const;

 private:
  trace::Step Allocate(uint32_t slot);

  std::vector<uint64_t> sizes_;
  int doublings_;
  uint32_t stream_;
  Pattern pattern_;
  uint32_t choices_;  // The blocks that are replaced have the slots below this.
  uint32_t oldest_ = 0;
  std::mt19937_64 random_{1};
};

}  // namespace mb::bench
