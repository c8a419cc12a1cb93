#include "client/heap/biased_lock.h"

#include <gtest/gtest.h>

#include <mutex>
#include <thread>
#include <vector>

namespace mb::heap {
namespace {

class BiasedLockTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!BiasedLock::CanBias()) GTEST_SKIP() << "this system has no quick membarrier";
  }

  // Returns how often it had to take the lock.
  int AcquireUntilBiased() {
    int taken = 0;
    for (; !lock_.biased_to_caller(); ++taken) const BiasedLock::Guard guard(lock_);
    return taken;
  }

  BiasedLock lock_;
};

TEST_F(BiasedLockTest, AnotherThreadRevokesTheBiasAndRaisesItsThreshold) {
  const int first = AcquireUntilBiased();
  lock_.lock();
  lock_.unlock();
  EXPECT_TRUE(lock_.biased_to_caller()) << "its own slow paths keep it";
  std::thread([&] { const std::lock_guard guard(lock_); }).join();
  EXPECT_GT(AcquireUntilBiased(), first);
}

TEST_F(BiasedLockTest, AnotherThreadWaitsForTheBiasedHolder) {
  AcquireUntilBiased();
  bool written = false;
  std::jthread other;
  const BiasedLock::Guard guard(lock_);
  other = std::jthread([&] {
    const std::lock_guard slow(lock_);
    EXPECT_TRUE(written);
  });
  while (lock_.biased_to_caller()) std::this_thread::yield();
  written = true;
}

TEST_F(BiasedLockTest, ThreadsThatWinAndLoseTheBiasLoseNoUpdate) {
  constexpr int kThreads = 3;
  constexpr int kEach = 1'000'000;
  int sum = 0;
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < kEach; ++i) {
        const BiasedLock::Guard guard(lock_);
        ++sum;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(sum, kThreads * kEach);
}

}  // namespace
}  // namespace mb::heap
