// What a free and a growth cost while a kernel runs. Needs a real GPU, unless it is given
// --stand-in.

#include <cstdio>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "membroker/membroker.hpp"
#include "tests/bench/bench_main.h"
#include "tests/bench/samples.h"
#include "tests/support/gpu.h"
#include "tests/support/test_daemon.h"

namespace mb::test {
namespace {

constexpr int kRounds = 9;
constexpr Duration kKernelTime = std::chrono::milliseconds(200);
constexpr Bytes kTouched = KiB(4);

// `round` starts a kernel and returns the time of the one call that it makes under it.
void MeasureUnderKernel(const char* label, int rounds, const GpuStream& stream,
                        const std::function<Duration()>& round) {
  std::vector<double> samples;
  for (int i = 0; i < rounds; ++i) {
    samples.push_back(Micros(round()));
    stream.Synchronize();
  }
  std::printf("| %s | %.1f | %.1f |\n", label, Median(samples), Quantile(samples, 1));
}

void MeasureUnderKernels(const membroker::Client& client, int rounds) {
  const GpuStream stream;
  const GpuStream other;
  const auto spin = [&](void* memory) {
    Gpu::Get().SpinFill(memory, kTouched, 1, kKernelTime, stream.get());
  };
  std::puts("| One call while a 200 ms kernel runs | Median, µs | Slowest, µs |\n|---|---|---|");
  MeasureUnderKernel("Free a buffer after its stream", rounds, stream, [&] {
    while (client.GetUsage().held_bytes != 0) std::this_thread::yield();
    membroker::Buffer buffer = client.Allocate(MiB(64).count());
    spin(buffer.data());
    return Time([&] { buffer.FreeAfter(stream.get()); });
  });
  membroker::Parked(client).Drain();

  const membroker::Heap heap(client);
  const auto free_block = [&] {
    void* block = heap.Allocate(MiB(64).count(), stream.get());
    spin(block);
    return Time([&] { heap.Free(block, stream.get()); });
  };
  MeasureUnderKernel("Free a block, unattached stream", rounds, stream, free_block);
  const membroker::Member member = heap.Attach(stream.get());
  MeasureUnderKernel("Free a block, attached stream", rounds, stream, free_block);

  void* busy = member.Allocate(MiB(64).count());
  MeasureUnderKernel("Grow, with an idle segment to return", rounds, stream, [&] {
    heap.Trim();
    heap.Free(heap.Allocate(MiB(64).count(), other.get()), other.get());
    other.Synchronize();
    spin(busy);
    void* block = nullptr;
    const Duration taken = Time([&] { block = heap.Allocate(MiB(128).count(), other.get()); });
    heap.Free(block, other.get());
    return taken;
  });
}

void Measure(const std::string& gpu, int rounds) {
  const TestDaemon daemon({.backend = TestBackend::kCuda,
                           .environment = {{"CUDA_VISIBLE_DEVICES", Gpu::Get().uuid()}}});
  std::printf("On %s; a free should take under 50 µs.\n\n", gpu.c_str());
  MeasureUnderKernels(membroker::Client::Connect({.socket = daemon.socket()}), rounds);
}

}  // namespace
}  // namespace mb::test

int main(int argc, char** argv) {
  const int rounds = argc > 1 ? 1 : mb::test::kRounds;
  return mb::test::GpuBenchMain(argc, argv,
                                [&](const std::string& gpu) { mb::test::Measure(gpu, rounds); });
}
