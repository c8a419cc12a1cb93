#include "tests/bench/allocators/rows.h"

#include <array>
#include <barrier>
#include <cstdio>
#include <deque>
#include <future>
#include <memory>
#include <stdexcept>
#include <thread>

#include "membroker/client.hpp"
#include "tests/bench/allocators/driver_calls.h"
#include "tests/bench/allocators/work.h"
#include "tests/support/gpu.h"

namespace mb::bench {
namespace {

using std::chrono::milliseconds;

constexpr int kWarmingReplays = 6;
constexpr uint32_t kThreads = 8;
// A round repeats its work for this long.
constexpr milliseconds kRound{15};

Instant Now() { return SystemClock().Now(); }
double Nanoseconds(Instant since) { return static_cast<double>((Now() - since).count()); }

// Stops after three rounds or more, once they have taken the allowance.
template <typename Round>
void Repeat(int rounds, milliseconds allowance, Round round) {
  const Instant end = Now() + allowance;
  for (int i = 0; i < rounds && (i < 3 || Now() < end); ++i) round();
}

// A contender with its streams, and the slots for its blocks.
class Entrant {
 public:
  Entrant(const Bench& bench, uint32_t streams, uint32_t slots,
          std::optional<uint64_t> cap = std::nullopt)
      : streams_(bench.on_gpu ? streams : 0), labels_(streams), blocks_(slots) {
    Setup setup = bench.setup;
    setup.cap = cap;
    for (uint32_t i = 0; i < streams; ++i) {
      setup.streams.push_back(bench.on_gpu ? static_cast<void*>(streams_[i].get()) : &labels_[i]);
    }
    contender_.reset(bench.make(setup));
    if (!contender_) throw std::invalid_argument("the module has no variant " + setup.variant);
  }

  Contender& contender() const { return *contender_; }

  // The time that the calls took, in ns.
  double Run(const Steps& steps) {
    const Instant start = Now();
    contender_->Run(steps, blocks_.data());
    return Nanoseconds(start);
  }

  void Synchronize() const {
    for (const test::GpuStream& stream : streams_) stream.Synchronize();
  }

 private:
  std::deque<test::GpuStream> streams_;
  std::vector<char> labels_;
  std::vector<void*> blocks_;
  std::unique_ptr<Contender> contender_;
};

// The memory of the round before may still be on its way back to the driver.
void LetReleasesEnd() { std::this_thread::sleep_for(milliseconds(100)); }

// The pairs a second that the first `count` threads reach together.
double Throughput(const Bench& bench, const Entrant& entrant, const std::vector<Steps>& work,
                  uint32_t slots, uint32_t count) {
  Instant start;
  std::barrier ready(count, [&]() noexcept { start = Now(); });
  std::vector<std::future<uint64_t>> threads;
  for (uint32_t i = 0; i < count; ++i) {
    threads.push_back(std::async(std::launch::async, [&, i] {
      if (bench.on_gpu) test::Gpu::Get();
      std::vector<void*> blocks(slots);
      ready.arrive_and_wait();
      uint64_t pairs = 0;
      for (; Now() < start + 2 * kRound; pairs += work[i].size() / 2) {
        entrant.contender().Run(work[i], blocks.data());
      }
      return pairs;
    }));
  }
  uint64_t pairs = 0;
  for (std::future<uint64_t>& thread : threads) pairs += thread.get();
  const double taken = Nanoseconds(start);
  entrant.Synchronize();
  return static_cast<double>(pairs) * 1e9 / taken;
}

// Adds the times of a new heap's first replay and of its last. Stops early if the replays are slow.
void TimeReplays(const Bench& bench, const trace::Trace& trace, std::optional<uint64_t> cap,
                 Figures& figures) {
  LetReleasesEnd();
  Entrant entrant(bench, trace.streams, trace.slots, cap);
  std::vector<double> times;
  const Instant end = Now() + std::chrono::seconds(1);
  while (times.size() < kWarmingReplays && (times.size() < 2 || Now() < end)) {
    times.push_back(entrant.Run(trace.steps) / 1e6);
    entrant.Synchronize();
  }
  figures[cap ? "capped_first_ms" : "free_first_ms"].push_back(times.front());
  figures[cap ? "capped_last_ms" : "free_last_ms"].push_back(times.back());
}

}  // namespace

Figures MeasurePairs(const Bench& bench, const trace::Trace& trace) {
  Figures figures;
  Entrant entrant(bench, trace.streams, trace.slots);
  Repeat(kWarmingReplays, milliseconds(2000), [&] {
    entrant.Run(trace.steps);
    entrant.Synchronize();
    if (const std::optional<uint64_t> peak = entrant.contender().PeakBytes()) {
      figures["footprint"].push_back(static_cast<double>(*peak) /
                                     static_cast<double>(trace.peak_live.count()));
    }
  });
  Repeat(bench.rounds, milliseconds(400), [&] {
    double taken = 0;
    double pairs = 0;
    for (const Instant end = Now() + kRound; pairs == 0 || Now() < end;) {
      taken += entrant.Run(trace.steps);
      pairs += static_cast<double>(trace.allocations);
    }
    entrant.Synchronize();
    figures["ns"].push_back(taken / pairs);
  });
  return figures;
}

Figures MeasureFirstPass(const Bench& bench, const trace::Trace& trace) {
  Figures figures;
  Repeat(bench.rounds, milliseconds(1000), [&] {
    LetReleasesEnd();
    Entrant entrant(bench, trace.streams, trace.slots);
    figures["ms"].push_back(entrant.Run(trace.steps) / 1e6);
    entrant.Synchronize();
  });
  return figures;
}

Figures MeasureThreads(const Bench& bench) {
  constexpr uint32_t kLive = 64;
  std::vector<Steps> work;
  for (uint32_t stream = 0; stream < kThreads; ++stream) {
    Churn churn(kLive, /*doublings=*/14, stream, Churn::Pattern::kAny);
    Steps& steps = work.emplace_back(churn.Fill());
    for (const Steps& more : {churn.Replace(500), churn.Empty()}) {
      steps.insert(steps.end(), more.begin(), more.end());
    }
  }
  const Entrant entrant(bench, kThreads, 0);
  for (int i = 0; i < 4; ++i) Throughput(bench, entrant, work, kLive, kThreads);
  Figures figures;
  for (int round = 0; round < bench.rounds; ++round) {
    figures["one"].push_back(Throughput(bench, entrant, work, kLive, 1));
    figures["eight"].push_back(Throughput(bench, entrant, work, kLive, kThreads));
  }
  return figures;
}

Figures MeasureLiveBlocks(const Bench& bench, uint32_t blocks) {
  constexpr uint32_t kPairs = 100'000;
  constexpr std::array kPatterns = {std::pair("oldest", Churn::Pattern::kOldest),
                                    std::pair("some", Churn::Pattern::kSome),
                                    std::pair("any", Churn::Pattern::kAny)};
  Figures figures;
  for (const auto& [name, pattern] : kPatterns) {
    Entrant entrant(bench, 1, blocks);
    Churn churn(blocks, /*doublings=*/4, 0, pattern);
    entrant.Run(churn.Fill());
    entrant.Run(churn.Replace(kPairs));
    for (int round = 0; round < bench.rounds; ++round) {
      figures[name].push_back(entrant.Run(churn.Replace(kPairs)) / kPairs);
    }
    entrant.Run(churn.Empty());
  }
  return figures;
}

Figures MeasureUnderCap(const Bench& bench, const trace::Trace& trace) {
  Figures figures;
  const uint64_t live = trace.peak_live.count();
  try {
    Repeat(bench.rounds, milliseconds(0), [&] {
      TimeReplays(bench, trace, std::nullopt, figures);
      TimeReplays(bench, trace, live + live / 20, figures);
    });
  } catch (const membroker::OutOfMemory& refusal) {
    std::fprintf(stderr, "%s\n", refusal.what());
    figures["refused"] = {1};
  }
  return figures;
}

Figures MeasureTraffic(const Bench& bench, const trace::Trace& trace) {
  Figures figures;
  Entrant entrant(bench, trace.streams, trace.slots);
  const auto driver_calls = [&] { return bench.on_gpu ? DriverCalls() : std::nullopt; };
  for (int replay = 0; replay < 8; ++replay) {
    const uint64_t rpcs = membroker::RpcCount();
    const std::optional<uint64_t> calls = driver_calls();
    entrant.Run(trace.steps);
    // What the library does in the background belongs to the replay that caused it.
    std::this_thread::sleep_for(milliseconds(10));
    figures["rpcs"].push_back(static_cast<double>(membroker::RpcCount() - rpcs));
    if (calls) figures["driver_calls"].push_back(static_cast<double>(*driver_calls() - *calls));
  }
  return figures;
}

}  // namespace mb::bench
