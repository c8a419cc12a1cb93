#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "client/heap/heap.h"
#include "client/heap/member.h"
#include "common/base/backing.h"
#include "tests/client/heap/fake_source.h"
#include "tests/client/stream/fake_stream_backend.h"
#include "tests/support/printers.h"

namespace mb::test {

// A heap over fakes. Every test ends by checking that closing it gives back all that it should.
// It grows by 64 MiB or more for a large block, on either backing.
class HeapFixture : public testing::Test {
 protected:
  explicit HeapFixture(Backing backing) : backing_(backing) {
    source_->on_await_device = [this] {
      ++device_waits_;
      stream_backend_->FinishDevice();
      return absl::OkStatus();
    };
  }

  void TearDown() override {
    heap_->Close();
    queue_.Drain();
    EXPECT_EQ(source_->held(), expect_lost_);
    EXPECT_TRUE(source_->ranges() == 0 || !expect_lost_.zero());
    EXPECT_EQ(stream_backend_->counts().misuses, 0);
  }

  // Throws, since no test can go on without the value.
  template <typename Value>
  static Value Must(absl::StatusOr<Value> value) {
    if (!value.ok()) throw std::runtime_error(value.status().ToString());
    return *std::move(value);
  }

  heap::Member Attach(std::optional<stream::Stream> stream,
                      const heap::MemberOptions& options = {}) {
    return Must(heap::Member::Open(heap_, stream, options));
  }
  static void* Allocate(const heap::Member& member, Bytes size) {
    return Must(member.Allocate(size.count()));
  }
  void* Allocate(stream::Stream stream, Bytes size) {
    return Must(heap_->Allocate(size.count(), stream));
  }
  // Frees `block` behind work that is still running, and returns that work.
  FakeStreamBackend::Work FreeBusy(void* block, stream::Stream stream) {
    const FakeStreamBackend::Work work = stream_backend_->Enqueue(stream);
    Free(block, stream);
    return work;
  }
  void Free(void* block, stream::Stream stream) {
    EXPECT_EQ(heap_->Free(block, stream), absl::OkStatus());
  }
  Bytes TrimAll(bool wait = true) { return heap_->Trim(Bytes::Unlimited(), wait); }
  Bytes Used() const { return heap_->Report().usage.used_current; }

  template <typename Value>
  Value ByBacking(Value ipc, Value vmm) const {
    return backing_ == Backing::kIpc ? ipc : vmm;
  }

  const Backing backing_;
  std::atomic<int> device_waits_ = 0;
  stream::Stream a_ = StreamNumber(1);
  stream::Stream b_ = StreamNumber(2);
  const std::shared_ptr<FakeStreamBackend> stream_backend_ = std::make_shared<FakeStreamBackend>();
  const std::shared_ptr<FakeSource> source_ = std::make_shared<FakeSource>(ByBacking(false, true));
  stream::ParkedQueue queue_;
  const std::shared_ptr<heap::Heap> heap_ =
      std::make_shared<heap::Heap>(heap::HeapSettings{.source = source_,
                                                      .stream_backend = stream_backend_,
                                                      .parked = queue_,
                                                      .address_range = GiB(4),
                                                      .least_growth = MiB(64)});
  Bytes expect_lost_;
};

inline const auto kBackings = testing::Values(Backing::kIpc, Backing::kVmm);
inline std::string Label(Backing backing) { return backing == Backing::kIpc ? "Ipc" : "Vmm"; }

class EachBackingTest : public HeapFixture, public testing::WithParamInterface<Backing> {
 protected:
  EachBackingTest() : HeapFixture(GetParam()) {}
};

#define MB_ON_EACH_BACKING(Suite)                          \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::mb::test::kBackings, \
                           [](const auto& run) { return ::mb::test::Label(run.param); })

inline uintptr_t Address(const void* block) { return reinterpret_cast<uintptr_t>(block); }

}  // namespace mb::test
