#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "client/trace/step.h"

// What allocator_bench needs of an allocator. Each family is a module that it loads, so that a
// missing library leaves out only its own. Errors throw.
namespace mb::bench {

struct Setup {
  std::string variant;
  std::string socket;          // Of membroker's daemon.
  std::vector<void*> streams;  // By a step's stream number. They outlive the contender.
  std::optional<uint64_t> cap;
};

// An allocator that holds no memory yet, and gives all back when it is destroyed.
// Threads: any, each with streams of its own.
class Contender {
 public:
  virtual ~Contender() = default;
  virtual void Run(std::span<const trace::Step> steps, void** blocks) = 0;
  // The most that it has held, if that depends on the work.
  virtual std::optional<uint64_t> PeakBytes() = 0;
};

// Puts an allocator's calls into the loop itself, so that none pays for an indirect call.
template <typename Allocator>
class Inlined final : public Contender {
 public:
  template <typename... Arguments>
  explicit Inlined(Arguments&&... arguments) : allocator_(std::forward<Arguments>(arguments)...) {}

  void Run(std::span<const trace::Step> steps, void** blocks) override {
    const trace::Step* next = nullptr;
    trace::Replay(steps, blocks, allocator_, next);
  }
  std::optional<uint64_t> PeakBytes() override { return allocator_.PeakBytes(); }

 private:
  Allocator allocator_;
};

// What a module exports. The caller owns the result, which is null for an unknown variant.
extern "C" [[gnu::visibility("default")]] Contender* MakeContender(const Setup& setup);

}  // namespace mb::bench
