// Giving up a wait.

#include <atomic>
#include <functional>

#include "tests/client/library/fixture.h"

namespace mb::test {
namespace {

using membroker::InterruptScope;
using membroker::kForever;

class InterruptTest : public LibraryTest {
 protected:
  // Interrupts `wait` once it is in the daemon's queue, behind a domain that is full.
  void ExpectGivenUp(const std::function<void()>& wait) {
    const uint64_t before = Held();
    const membroker::Reservation rest = Connect().Reserve(1_GiB - before);
    const InterruptScope scope([&] { return daemon_.Device().waiters == 1; });
    EXPECT_EQ(Thrown(wait).code(), MEMBROKER_ERROR_CANCELLED);
    EXPECT_EQ(daemon_.Device().waiters, 0U);
    rest.Shrink(1_GiB - before);
    EXPECT_EQ(Held(), before);
  }

  const Client client_ = Connect();
};

TEST_F(InterruptTest, ABufferLeavesTheQueueAndChargesNothing) {
  ExpectGivenUp([&] { client_.Allocate(64_MiB, {.wait = kForever}); });
  EXPECT_EQ(client_.Allocate(1_GiB).size(), 1_GiB);
}

TEST_F(InterruptTest, ALazyBufferCanBeResolvedLater) {
  const Buffer lazy = client_.Allocate(64_MiB, {.lazy = true});
  ExpectGivenUp([&] { lazy.Resolve(kForever); });
  EXPECT_NE(lazy.Resolve(), nullptr);
  EXPECT_EQ(Held(), 64_MiB);
}

TEST_F(InterruptTest, AReservationKeepsItsSize) {
  ExpectGivenUp([&] { client_.Reserve(64_MiB, {.wait = kForever}); });
  const membroker::Reservation reservation = client_.Reserve(2_MiB);
  ExpectGivenUp([&] { reservation.Grow(64_MiB, kForever); });
  EXPECT_EQ(reservation.size(), 2_MiB);
}

TEST_F(InterruptTest, AHeapGoesOnServing) {
  const membroker::Heap heap(client_);
  ExpectGivenUp([&] { heap.Allocate(64_MiB, nullptr, kForever); });
  EXPECT_NE(heap.Allocate(64_MiB, nullptr), nullptr);
}

TEST_F(InterruptTest, AGrantThatCrossesTheInterruptIsUndone) {
  Buffer all = client_.Allocate(1_GiB);
  const InterruptScope scope([&] {
    if (daemon_.Device().waiters == 0) return false;
    all.Free();
    return Eventually([&] { return daemon_.Device().waiters == 0 && Held() == 64_MiB; });
  });
  EXPECT_EQ(Thrown([&] { client_.Allocate(64_MiB, {.wait = kForever}); }).code(),
            MEMBROKER_ERROR_CANCELLED);
  EXPECT_EQ(Held(), 0U);
}

TEST_F(InterruptTest, ACheckThatDeclinesMayMakeTheRoomItself) {
  Buffer all = client_.Allocate(1_GiB);
  const InterruptScope scope([&] {
    if (all) all.Free();
    return false;
  });
  EXPECT_EQ(client_.Allocate(64_MiB, {.wait = kForever}).size(), 64_MiB);
}

TEST_F(InterruptTest, ItConcernsOneThreadAndEndsWithItsScope) {
  Buffer all = client_.Allocate(1_GiB);
  std::future<Buffer> other = AllocateInBackground(client_, 64_MiB);
  ASSERT_TRUE(SomeoneWaits());
  {
    const InterruptScope scope([]() -> bool { throw std::runtime_error("stop"); });
    EXPECT_EQ(Thrown([&] { client_.Allocate(2_MiB, {.wait = kForever}); }).code(),
              MEMBROKER_ERROR_CANCELLED);
    EXPECT_EQ(Thrown([&] { client_.WatchFailures().Next(kForever); }).code(),
              MEMBROKER_ERROR_CANCELLED);
  }
  EXPECT_EQ(Thrown([&] { client_.Allocate(2_MiB, {.wait = 100ms}); }).code(),
            MEMBROKER_ERROR_OUT_OF_MEMORY);
  all.Free();
  EXPECT_EQ(other.get().size(), 64_MiB);
}

}  // namespace
}  // namespace mb::test
