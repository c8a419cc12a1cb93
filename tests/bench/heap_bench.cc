// What a free and a growth cost while a kernel runs. Needs a real GPU, unless it is given
// --stand-in.

#include <algorithm>
#include <cstdio>
#include <functional>
#include <string_view>
#include <thread>
#include <vector>

#include "membroker/membroker.hpp"
#include "tests/support/gpu.h"
#include "tests/support/test_daemon.h"

namespace mb::test {
namespace {

constexpr int kRounds = 9;
constexpr Duration kKernelTime = std::chrono::milliseconds(200);
constexpr Bytes kTouched = KiB(4);

using Samples = std::vector<double>;

template <typename Action>
double Nanoseconds(Action action) {
  const Instant start = SystemClock().Now();
  action();
  return static_cast<double>((SystemClock().Now() - start).count());
}

void PrintSpread(const char* label, Samples samples, double unit) {
  std::sort(samples.begin(), samples.end());
  std::printf("  %-44s %9.1f  (%.1f to %.1f)\n", label, samples[samples.size() / 2] / unit,
              samples.front() / unit, samples.back() / unit);
}

// `round` starts a kernel and returns the time of the one call that it makes under it.
void MeasureUnderKernel(const char* label, int rounds, const GpuStream& stream,
                        const std::function<double()>& round) {
  Samples samples;
  for (int i = 0; i < rounds; ++i) {
    samples.push_back(round());
    stream.Synchronize();
  }
  std::printf("  %-36s first %9.1f\n", label, samples.front() / 1000);
  PrintSpread("", samples, 1000);
}

void MeasureUnderKernels(const membroker::Client& client, int rounds) {
  const GpuStream stream;
  const GpuStream other;
  const auto spin = [&](void* memory) {
    Gpu::Get().SpinFill(memory, kTouched, 1, kKernelTime, stream.get());
  };
  std::puts("One call while a 200 ms kernel runs, us (target for a free: under 50)");
  MeasureUnderKernel("free a buffer", rounds, stream, [&] {
    while (client.GetUsage().held_bytes != 0) std::this_thread::yield();
    membroker::Buffer buffer = client.Allocate(MiB(64).count());
    spin(buffer.data());
    return Nanoseconds([&] { buffer.FreeAfter(stream.get()); });
  });
  membroker::Parked(client).Drain();

  const membroker::Heap heap(client);
  const auto free_block = [&] {
    void* block = heap.Allocate(MiB(64).count(), stream.get());
    spin(block);
    return Nanoseconds([&] { heap.Free(block, stream.get()); });
  };
  MeasureUnderKernel("free a block, unattached stream", rounds, stream, free_block);
  const membroker::Member member = heap.Attach(stream.get());
  MeasureUnderKernel("free a block, attached stream", rounds, stream, free_block);

  void* busy = member.Allocate(MiB(64).count());
  MeasureUnderKernel("grow, with an idle segment to return", rounds, stream, [&] {
    heap.Trim();
    heap.Free(heap.Allocate(MiB(64).count(), other.get()), other.get());
    other.Synchronize();
    spin(busy);
    void* block = nullptr;
    const double taken = Nanoseconds([&] { block = heap.Allocate(MiB(128).count(), other.get()); });
    heap.Free(block, other.get());
    return taken;
  });
}

void Measure(bool stand_in) {
  const Gpu& gpu = Gpu::Get();
  const TestDaemon daemon(
      {.backend = TestBackend::kCuda, .environment = {{"CUDA_VISIBLE_DEVICES", gpu.uuid()}}});
  const auto client = membroker::Client::Connect({.socket = daemon.socket()});
  std::printf("Median (least to most) of one run on %s\n",
              stand_in ? "the stand-in, which is no GPU" : client.GetDevice().name);
  MeasureUnderKernels(client, stand_in ? 1 : kRounds);
}

}  // namespace
}  // namespace mb::test

int main(int argc, char** argv) {
  const bool stand_in = argc == 2 && std::string_view(argv[1]) == "--stand-in";
  if (argc > 1 && !stand_in) {
    std::fputs("usage: heap_bench [--stand-in]\n", stderr);
    return 2;
  }
  try {
    if (stand_in) {
      mb::test::FakeCuda::ForThisProcess();
    } else if (const std::string why = mb::test::Gpu::WhyNotReal(); !why.empty()) {
      throw std::runtime_error("this benchmark needs a GPU: " + why);
    }
    mb::test::Measure(stand_in);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
