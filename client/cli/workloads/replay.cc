#include "client/cli/workloads/replay.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/base/flags.h"
#include "client/cli/base/interrupts.h"
#include "client/cli/base/library_errors.h"
#include "client/cli/base/output.h"
#include "client/cli/base/progress_bar.h"
#include "client/cli/rpc/admin_client.h"
#include "client/cli/rpc/device_selection.h"
#include "client/cli/workloads/streams.h"
#include "client/trace/trace.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "membroker/membroker.hpp"

namespace mb::cli {
namespace {

constexpr uint32_t kMostStreams = 1024;
// Steps between looks at the clock: enough for a look to cost a pair under 0.1 ns.
constexpr size_t kBatch = 1024;

struct Plan {
  std::string socket;
  std::string path;
  trace::Trace trace;
  std::string domain;
  Flag device;
  uint64_t repeats = 1;
};

struct Figures {
  Bytes peak_held;
  // Of the last repeat.
  uint64_t rpcs = 0;
  double ns_per_pair = 0;
};

// A heap with a member for each stream of the trace.
class AttachedHeap {
 public:
  AttachedHeap(const membroker::Client& client, int device, std::vector<OwnedStream> streams)
      : streams_(std::move(streams)), heap_(client, device) {
    members_.reserve(streams_.size());
    for (const OwnedStream& stream : streams_) members_.push_back(heap_.Attach(stream.get()));
  }

  void* Allocate(uint64_t bytes, uint32_t stream) { return members_[stream].Allocate(bytes); }
  void Free(void* block, uint64_t /*bytes*/, uint32_t stream) { members_[stream].Free(block); }

 private:
  std::vector<OwnedStream> streams_;
  membroker::Heap heap_;
  std::vector<membroker::Member> members_;
};

void WarnOfIgnoredColumns(const std::string& path, const trace::Trace& trace) {
  if (trace.ignored_columns.empty()) return;
  const auto quoted = [](std::string* out, const std::string& name) { *out += Quote(name); };
  Warn(absl::StrFormat(
      "%s: ignoring the column%s %s%s", Quote(path), trace.ignored_columns.size() > 1 ? "s" : "",
      absl::StrJoin(trace.ignored_columns, ", ", quoted),
      trace.has_stream_column ? "" : "; none is called 'stream', so all rows are on one stream"));
}

absl::StatusOr<Plan> ReadPlan(const std::string& path, const ReplayFlags& flags) {
  Plan plan{.path = path};
  if (flags.domain) {
    MB_ASSIGN_OR_RETURN(plan.domain, DomainName(*flags.domain));
  }
  if (flags.device) {
    MB_ASSIGN_OR_RETURN(plan.device, DeviceFlag("--device", *flags.device));
  }
  if (flags.repeat) {
    MB_ASSIGN_OR_RETURN(plan.repeats, CountFlag("--repeat", *flags.repeat, 1));
  }
  MB_ASSIGN_OR_RETURN(plan.trace, trace::Read(path));
  if (plan.trace.streams > kMostStreams) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d streams; merge some, to leave at most %d", Quote(path),
                        plan.trace.streams, kMostStreams));
  }
  WarnOfIgnoredColumns(path, plan.trace);
  return plan;
}

// Returns the time spent in the heap.
absl::StatusOr<Duration> ReplayOnce(const Plan& plan, uint64_t repeat, AttachedHeap& heap,
                                    ProgressBar& progress) {
  const std::span<const trace::Step> steps = plan.trace.steps;
  std::vector<void*> blocks(plan.trace.slots);
  const trace::Step* next = nullptr;
  Duration taken{};
  try {
    for (size_t done = 0; done < steps.size();) {
      const auto batch = steps.subspan(done, std::min(kBatch, steps.size() - done));
      const Instant start = SystemClock().Now();
      trace::Replay(batch, blocks.data(), heap, next);
      taken += SystemClock().Now() - start;
      done += batch.size();
      const double part = static_cast<double>(done) / static_cast<double>(steps.size());
      progress.Update((static_cast<double>(repeat) + part) / static_cast<double>(plan.repeats));
    }
  } catch (const membroker::Error& error) {
    const size_t step = std::min<size_t>(next - steps.data(), plan.trace.lines.size() - 1);
    return absl::Status(
        StatusCodeOf(error.code()),
        absl::StrFormat("%s, line %d: %s", Quote(plan.path), plan.trace.lines[step], error.what()));
  }
  return taken;
}

absl::StatusOr<Figures> Measure(const Plan& plan) {
  const auto client = membroker::Client::Connect({.socket = plan.socket, .domain = plan.domain});
  int device = 0;
  if (plan.device) {
    MB_ASSIGN_OR_RETURN(const uint32_t index, FindDevice(client, *plan.device));
    device = membroker::DaemonDevice(index);
  }
  MB_ASSIGN_OR_RETURN(auto streams, CreateStreams(client, device, plan.trace.streams));
  AttachedHeap heap(client, device, std::move(streams));

  Figures figures;
  ProgressBar progress("replaying");
  for (uint64_t repeat = 0; repeat < plan.repeats && plan.trace.allocations > 0; ++repeat) {
    const uint64_t rpcs = membroker::RpcCount();
    MB_ASSIGN_OR_RETURN(const Duration taken, ReplayOnce(plan, repeat, heap, progress));
    // Memory that goes back in the background counts against the repeat that sent it.
    membroker::Parked(client).Drain();
    figures.rpcs = membroker::RpcCount() - rpcs;
    figures.ns_per_pair =
        static_cast<double>(taken.count()) / static_cast<double>(plan.trace.allocations);
  }
  figures.peak_held = Bytes(client.GetUsage(device).peak_bytes);
  return figures;
}

std::string Json(const Plan& plan, const Figures& figures) {
  return absl::StrFormat(
      R"({"allocations": %d, "streams": %d, "repeats": %d, "peak_live_bytes": %d, )"
      R"("peak_held_bytes": %d, "rpcs": %d, "ns_per_pair": %.2f})"
      "\n",
      plan.trace.allocations, plan.trace.streams, plan.repeats, plan.trace.peak_live.count(),
      figures.peak_held.count(), figures.rpcs, figures.ns_per_pair);
}

std::string Text(const Plan& plan, const Figures& figures) {
  const trace::Trace& trace = plan.trace;
  const std::string ratio =
      trace.peak_live.zero()
          ? ""
          : absl::StrFormat(", %.3f times live", static_cast<double>(figures.peak_held.count()) /
                                                     static_cast<double>(trace.peak_live.count()));
  return absl::StrFormat(
      "replayed     %s on %s, %s\npeak live    %s\npeak held    %s%s\n"
      "last repeat  %.1f ns a pair, %s\n",
      Plural(trace.allocations, "allocation"), Plural(trace.streams, "stream"),
      Plural(plan.repeats, "time"), FormatBytes(trace.peak_live), FormatBytes(figures.peak_held),
      ratio, figures.ns_per_pair, Plural(figures.rpcs, "RPC"));
}

}  // namespace

absl::Status Replay(const std::string& socket, const std::string& path, const ReplayFlags& flags) {
  // Exiting is all it takes: the daemon drops the charges of a process that has died.
  MB_RETURN_IF_ERROR(ExitOnInterrupt(ProgressBar::Possible() ? "\r\x1b[Kmembroker: interrupted\n"
                                                             : "membroker: interrupted\n"));
  MB_ASSIGN_OR_RETURN(Plan plan, ReadPlan(path, flags));
  plan.socket = ClientSocketPath(socket);
  MB_RETURN_IF_ERROR(CheckDaemon(plan.socket));
  return CatchLibraryErrors([&]() -> absl::Status {
    MB_ASSIGN_OR_RETURN(const Figures figures, Measure(plan));
    return Print(flags.json ? Json(plan, figures) : Text(plan, figures));
  });
}

}  // namespace mb::cli
