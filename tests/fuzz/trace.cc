// Allocation traces, in membroker's format and RMM's.

#include "client/trace/trace.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "tests/fuzz/target.h"

namespace mb::fuzz {

void Try(std::string_view input) {
  const MemoryFile file(input);
  const absl::StatusOr<trace::Trace> trace = trace::Read(file.path());
  if (!trace.ok()) return RequireClear(trace.status());

  std::vector<std::optional<uint64_t>> blocks(trace->slots);
  Bytes live;
  Bytes peak;
  for (const trace::Step& step : trace->steps) {
    Require(step.slot < trace->slots && step.stream < trace->streams, "a step is within bounds");
    std::optional<uint64_t>& block = blocks[step.slot];
    if (step.frees != 0) {
      Require(block == step.bytes, "only a live block is freed, and with its own size");
      block.reset();
      live -= Bytes(step.bytes);
    } else {
      Require(!block, "a live block keeps its slot");
      block = step.bytes;
      live += Bytes(step.bytes);
      peak = std::max(peak, live);
    }
  }
  Require(trace->steps.size() == 2 * trace->allocations, "every block is freed");
  Require(peak == trace->peak_live, "the peak is that of the steps");
}

}  // namespace mb::fuzz
