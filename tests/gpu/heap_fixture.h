#pragma once

#include <chrono>
#include <string>

#include "membroker/membroker.hpp"
#include "tests/support/gpu_test.h"
#include "tests/support/printers.h"

namespace mb::test {

inline constexpr Duration kKernelTime = std::chrono::milliseconds(200);

// This process as a client of the domain "work", which has a cap.
class CappedClientTest : public GpuTest {
 protected:
  static constexpr Bytes kCap = MiB(128);

  void SetUp() override {
    GpuTest::SetUp();
    if (!ready()) return;
    StartDaemon("[[domain]]\nname = \"work\"\nmax = \"" + std::to_string(kCap.count()) + "\"\n");
    client_ = membroker::Client::Connect({.socket = daemon().socket(), .domain = "work"});
  }

  Bytes Held() { return Bytes(client_.GetUsage().held_bytes); }

  static bool Idle(const GpuStream& stream) {
    return gpu().driver().StreamQuery(stream.get()) == CUDA_SUCCESS;
  }

  // The code of the error that `call` throws.
  template <typename Call>
  static membroker_status ErrorOf(Call call) {
    try {
      call();
    } catch (const membroker::Error& error) {
      return error.code();
    }
    return MEMBROKER_OK;
  }

  membroker::Client client_;
};

// The same with a heap, which must give everything back in the end.
class HeapTest : public CappedClientTest {
 protected:
  static constexpr Bytes kTouched = KiB(64);

  void SetUp() override {
    CappedClientTest::SetUp();
    if (ready()) heap_ = membroker::Heap(client_);
  }

  void TearDown() override {
    if (!client_) return;
    heap_ = {};
    EXPECT_TRUE(Eventually([&] { return Held().zero(); }));
    EXPECT_EQ(membroker::Parked(client_).report().leaked, 0);
  }

  // Allocates a block, and frees it while a long kernel writes to it.
  void* FreeUnderKernel(Bytes size, CUstream stream) {
    void* block = heap_.Allocate(size.count(), stream);
    gpu().SpinFill(block, kTouched, 1, kKernelTime, stream);
    heap_.Free(block, stream);
    return block;
  }

  static void CountMismatches(void* block, Bytes size, uint32_t seed, void* counter,
                              CUstream stream) {
    ASSERT_EQ(gpu().kernels().CountMismatches(DeviceAddress(block), size.count() / 4, seed,
                                              DeviceAddress(counter), stream),
              absl::OkStatus());
  }
  void* NewCounter(const GpuStream& stream) {
    void* counter = heap_.Allocate(4, stream.get());
    gpu().Check(gpu().driver().MemsetD32Async(DeviceAddress(counter), 0, 1, stream.get()));
    stream.Synchronize();
    return counter;
  }

  membroker::Heap heap_;
};

}  // namespace mb::test
