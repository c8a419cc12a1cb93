#include "client/cli/workloads/replay.h"

#include <algorithm>
#include <optional>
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
#include "client/cli/workloads/snapshot.h"
#include "client/cli/workloads/streams.h"
#include "client/trace/trace.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "membroker/membroker.hpp"

namespace mb::cli {
namespace {

constexpr uint32_t kMaxStreams = 1024;
// Steps between readings of the clock: enough that those add under 0.1 ns to an allocate/free pair.
constexpr size_t kStepsPerBatch = 1024;

struct ReplayOptions {
  std::string socket;
  std::string name;  // Of the trace, for messages about its lines.
  trace::Trace trace;
  std::string domain;
  Flag device;
  uint64_t repeats = 1;
};

struct ReplayResult {
  Bytes peak_held;
  // Of the last repeat.
  uint64_t rpcs = 0;
  double ns_per_pair = 0;
};

// A heap with a member for each stream of the trace.
class AttachedHeap {
 public:
  AttachedHeap(membroker::Heap heap, std::vector<OwnedStream> streams)
      : streams_(std::move(streams)), heap_(std::move(heap)) {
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

// Sets the options' `trace` and `name`.
absl::Status ReadTrace(const std::string& path, const Flag& snapshot_device,
                       ReplayOptions& options) {
  std::optional<uint64_t> device;
  if (snapshot_device) {
    MB_ASSIGN_OR_RETURN(device, CountFlag("--snapshot-device", *snapshot_device, 0));
  }
  if (LooksLikeSnapshot(path)) {
    options.name = Quote(path) + " converted to CSV";
    MB_ASSIGN_OR_RETURN(std::string csv, ConvertSnapshot(path, device));
    MB_ASSIGN_OR_RETURN(options.trace, trace::Parse(std::move(csv), options.name));
    return absl::OkStatus();
  }
  options.name = Quote(path);
  MB_ASSIGN_OR_RETURN(options.trace, trace::Read(path));
  if (!device) return absl::OkStatus();
  return absl::InvalidArgumentError(
      options.name + " is a CSV trace, which has no devices; leave out --snapshot-device");
}

absl::StatusOr<ReplayOptions> ReadReplayOptions(const std::string& path, const ReplayFlags& flags) {
  ReplayOptions options;
  if (flags.domain) {
    MB_ASSIGN_OR_RETURN(options.domain, DomainName(*flags.domain));
  }
  if (flags.device) {
    MB_ASSIGN_OR_RETURN(options.device, DeviceFlag("--device", *flags.device));
  }
  if (flags.repeat) {
    MB_ASSIGN_OR_RETURN(options.repeats, CountFlag("--repeat", *flags.repeat, 1));
  }
  MB_RETURN_IF_ERROR(ReadTrace(path, flags.snapshot_device, options));
  if (options.trace.streams > kMaxStreams) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d streams; merge some, to leave at most %d", Quote(path),
                        options.trace.streams, kMaxStreams));
  }
  WarnOfIgnoredColumns(path, options.trace);
  return options;
}

// Returns the time spent in the heap.
absl::StatusOr<Duration> ReplayOnce(const ReplayOptions& options, uint64_t repeat,
                                    AttachedHeap& heap, ProgressBar& progress) {
  const std::span<const trace::Step> steps = options.trace.steps;
  std::vector<void*> blocks(options.trace.slots);
  const trace::Step* next = nullptr;
  Duration taken{};
  try {
    for (size_t done = 0; done < steps.size();) {
      const auto batch = steps.subspan(done, std::min(kStepsPerBatch, steps.size() - done));
      const Instant start = SystemClock().Now();
      trace::Replay(batch, blocks.data(), heap, next);
      taken += SystemClock().Now() - start;
      done += batch.size();
      const double part = static_cast<double>(done) / static_cast<double>(steps.size());
      progress.Update((static_cast<double>(repeat) + part) / static_cast<double>(options.repeats));
    }
  } catch (const membroker::Error& error) {
    const size_t step = std::min<size_t>(next - steps.data(), options.trace.lines.size() - 1);
    return absl::Status(
        StatusCodeOf(error.code()),
        absl::StrFormat("%s, line %d: %s", options.name, options.trace.lines[step], error.what()));
  }
  return taken;
}

absl::StatusOr<ReplayResult> Measure(const ReplayOptions& options) {
  const auto client =
      membroker::Client::Connect({.socket = options.socket, .domain = options.domain});
  int device = 0;
  if (options.device) {
    MB_ASSIGN_OR_RETURN(const uint32_t index, FindDevice(client, *options.device));
    device = membroker::DaemonDevice(index);
  }
  // Before the streams, since the library gets room for the CUDA context on a full GPU.
  membroker::Heap unattached(client, device);
  MB_ASSIGN_OR_RETURN(auto streams, CreateStreams(client, device, options.trace.streams));
  AttachedHeap heap(std::move(unattached), std::move(streams));

  ReplayResult result;
  ProgressBar progress("replaying");
  for (uint64_t repeat = 0; repeat < options.repeats && options.trace.allocations > 0; ++repeat) {
    const uint64_t rpcs = membroker::RpcCount();
    MB_ASSIGN_OR_RETURN(const Duration taken, ReplayOnce(options, repeat, heap, progress));
    // Memory that goes back in the background counts against the repeat that sent it.
    membroker::Parked(client).Drain();
    result.rpcs = membroker::RpcCount() - rpcs;
    result.ns_per_pair =
        static_cast<double>(taken.count()) / static_cast<double>(options.trace.allocations);
  }
  result.peak_held = Bytes(client.GetUsage(device).peak_bytes);
  return result;
}

std::string ReplayJson(const ReplayOptions& options, const ReplayResult& result) {
  return absl::StrFormat(
      R"({"allocations": %d, "streams": %d, "repeats": %d, "peak_live_bytes": %d, )"
      R"("peak_held_bytes": %d, "rpcs": %d, "ns_per_pair": %.2f})"
      "\n",
      options.trace.allocations, options.trace.streams, options.repeats,
      options.trace.peak_live.count(), result.peak_held.count(), result.rpcs, result.ns_per_pair);
}

std::string ReplayText(const ReplayOptions& options, const ReplayResult& result) {
  const trace::Trace& trace = options.trace;
  const std::string ratio = trace.peak_live.zero()
                                ? ""
                                : absl::StrFormat(", which is %.3f times as much",
                                                  static_cast<double>(result.peak_held.count()) /
                                                      static_cast<double>(trace.peak_live.count()));
  const bool once = options.repeats == 1;
  return absl::StrFormat(
      "Replayed %s on %s%s.\nThe trace had at most %s allocated at once.\nThe heap held at most "
      "%s%s.\n"
      "%s took %.0f ns for each allocation and its free, and made %s to the daemon.\n",
      Plural(trace.allocations, "allocation"), Plural(trace.streams, "stream"),
      once ? "" : ", " + Plural(options.repeats, "time"), FormatBytes(trace.peak_live),
      FormatBytes(result.peak_held), ratio, once ? "It" : "The last repeat", result.ns_per_pair,
      Plural(result.rpcs, "call"));
}

}  // namespace

absl::Status Replay(const std::string& socket, const std::string& path, const ReplayFlags& flags) {
  // An interrupt needs no clean-up: the daemon drops the charges of a dead process.
  MB_RETURN_IF_ERROR(ExitOnInterrupt(ProgressBar::Possible() ? "\r\x1b[Kmembroker: interrupted\n"
                                                             : "membroker: interrupted\n"));
  MB_ASSIGN_OR_RETURN(ReplayOptions options, ReadReplayOptions(path, flags));
  options.socket = ClientSocketPath(socket);
  MB_RETURN_IF_ERROR(CheckDaemon(options.socket));
  return CatchLibraryErrors([&]() -> absl::Status {
    MB_ASSIGN_OR_RETURN(const ReplayResult result, Measure(options));
    return Print(flags.json ? ReplayJson(options, result) : ReplayText(options, result));
  });
}

}  // namespace mb::cli
