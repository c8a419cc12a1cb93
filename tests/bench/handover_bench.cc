// How long idle heap memory in one process takes to reach a waiter in another, against the driver
// calls that any such handover needs: the holder's IPC close, the owner's free, its new allocation
// and handle, and the waiter's open. Needs a real GPU, unless it is given --stand-in.

#include <algorithm>
#include <cstdio>
#include <thread>
#include <vector>

#include "membroker/membroker.hpp"
#include "tests/bench/bench_main.h"
#include "tests/bench/samples.h"
#include "tests/gpu/client.h"
#include "tests/support/gpu.h"
#include "tests/support/test_daemon.h"

namespace mb::test {
namespace {

constexpr int kRounds = 31;
constexpr Bytes kTouched = KiB(4);
// Before each measurement, so that none pays for what the driver still does about the last one.
constexpr Duration kPause = std::chrono::milliseconds(15);

struct Span {
  Instant start;
  Instant end;
};

double MedianMillis(const std::vector<Duration>& samples) { return Micros(Median(samples)) / 1000; }

// The calls of a handover, in the same order. This process stands for the owner, and the peer times
// its own calls, so no messages are counted.
std::vector<Duration> DriverCallsAlone(GpuClient& peer, Bytes size) {
  const Gpu& gpu = Gpu::Get();
  CUdeviceptr address = 0;
  const auto hand_out = [&] {
    CUipcMemHandle handle{};
    Duration taken = Time([&] {
      gpu.Check(gpu.driver().MemAlloc(&address, size.count()), "cuMemAlloc");
      gpu.Check(gpu.driver().IpcGetMemHandle(&handle, address), "cuIpcGetMemHandle");
    });
    taken += Duration(std::stoll(peer.Ask("open", handle, kTouched)));
    peer.Do("fill", 1);
    if (peer.Ask("verify", 1) != "0") throw std::runtime_error("the peer read wrong data");
    return taken;
  };
  const auto take_back = [&] {
    const Duration closing(std::stoll(peer.Ask("close")));
    return closing + Time([&] { gpu.Check(gpu.driver().MemFree(address), "cuMemFree"); });
  };

  std::vector<Duration> samples(kRounds);
  hand_out();
  for (Duration& sample : samples) {
    std::this_thread::sleep_for(kPause);
    sample = take_back();
    sample += hand_out();
  }
  take_back();
  return samples;
}

// The peer leaves the only `size` bytes that the two may have idle in its heap, and this process
// asks for them. They are in different domains, so the memory goes through the driver.
Span Handover(GpuClient& peer, const membroker::Heap& heap, const membroker::Member& member,
              Bytes size) {
  if (const std::string answer = peer.Ask("burst", size, 1, kTouched, 1); answer != "0") {
    throw std::runtime_error("the peer's burst answered " + answer);
  }
  if (!Eventually([&] { return heap.report().reserved_bytes == 0; })) {
    throw std::runtime_error("the memory never left this process's heap");
  }
  std::this_thread::sleep_for(kPause);
  const Instant start = SystemClock().Now();
  void* block = member.Allocate(size.count(), kPatience);
  const Span span{start, SystemClock().Now()};
  member.Free(block);
  return span;
}

// Where the time goes, by the daemon's records: the request until the ask, the holder's close until
// its free, the daemon's driver calls until the grant, and the reply and the open.
void PrintLegs(const std::vector<Span>& spans, const std::vector<EventRecord>& events) {
  std::vector<std::pair<Instant, std::string>> marks;
  marks.reserve(events.size());
  for (const EventRecord& event : events) {
    marks.emplace_back(Duration(std::stoll(JsonAt(event.json, "/monotonic_ns").value())),
                       event.kind);
  }
  std::vector<std::vector<Duration>> legs(4);
  for (const Span& span : spans) {
    Instant last = span.start;
    size_t leg = 0;
    for (const char* kind : {"ask", "free", "grant"}) {
      const auto mark = std::find_if(marks.begin(), marks.end(), [&](const auto& candidate) {
        return candidate.first >= last && candidate.second == kind;
      });
      if (mark == marks.end()) throw std::runtime_error("a handover left no record");
      legs[leg++].push_back(mark->first - last);
      last = mark->first;
    }
    legs[leg].push_back(span.end - last);
  }
  for (const std::vector<Duration>& leg : legs) std::printf(" %8.3f", MedianMillis(leg));
  std::printf("\n");
}

void Measure(Bytes size) {
  const TestDaemon daemon({.backend = TestBackend::kCuda,
                           .environment = {{"CUDA_VISIBLE_DEVICES", Gpu::Get().uuid()}},
                           .backing = BackingPolicy::kIpc});
  daemon.CliOutput({"domain", "set", "pair", "--max", std::to_string(size.count())});
  daemon.CliOutput({"domain", "set", "pair/holder"});
  daemon.CliOutput({"domain", "set", "pair/waiter"});
  GpuClient peer(daemon.environment());
  peer.Do("connect", "pair/holder");
  const GpuStream stream;
  const auto client =
      membroker::Client::Connect({.socket = daemon.socket(), .domain = "pair/waiter"});
  const membroker::Heap heap(client);
  const membroker::Member member = heap.Attach(stream.get());

  const double alone = MedianMillis(DriverCallsAlone(peer, size));
  std::vector<Span> spans(kRounds);
  std::vector<Duration> handovers(kRounds);
  for (int round = 0; round < kRounds; ++round) {
    spans[round] = Handover(peer, heap, member, size);
    handovers[round] = spans[round].end - spans[round].start;
  }
  const double handover = MedianMillis(handovers);
  const double target = 1.5 * alone + 1;
  std::printf("%8s %12.3f %12.3f %12.3f   %-6s", FormatBytes(size).c_str(), alone, handover, target,
              Verdict(handover <= target));
  PrintLegs(spans, daemon.Activity());
}

void MeasureAll(const std::string& gpu) {
  std::printf("Medians of %d rounds on %s, in ms. The target is 1.5 x the driver's + 1.\n", kRounds,
              gpu.c_str());
  std::printf("%8s %12s %12s %12s %17s %8s %8s %8s\n", "size", "driver", "handover", "target",
              "ask", "free", "grant", "open");
  for (const Bytes size : {MiB(2), MiB(64), GiB(1), GiB(8)}) {
    if (size * 3 <= Gpu::Get().total()) Measure(size);
  }
}

}  // namespace
}  // namespace mb::test

int main(int argc, char** argv) { return mb::test::GpuBenchMain(argc, argv, mb::test::MeasureAll); }
