#include "membroker/adapters/router.hpp"

#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "tests/client/adapters/fixture.h"
#include "tests/support/gpu.h"

namespace mb::test {
namespace {

using membroker::Job;
using membroker::Route;
using membroker::Router;
using namespace membroker::literals;

uint64_t Used(const Job& job) { return job.heap().report().used_bytes; }

class RouterTest : public AdapterTest {
 protected:
  const Router router_{client_};
};

TEST_F(RouterTest, EachStreamIsChargedToItsJobAndOthersToTheDefault) {
  const membroker::Client query = client_.StartJob();
  const Job first = router_.AddJob(query);
  const Job second = router_.AddJob(client_.StartJob());
  const Route a = first.Attach(stream(0));
  const Route b = first.Attach(stream(1));
  const Route c = second.Attach(stream(2));
  for (size_t i = 0; i < 4; ++i) router_.Allocate(1_MiB << i, stream(i));
  router_.Allocate(16_MiB, nullptr);

  EXPECT_EQ(Used(first), 3_MiB);
  EXPECT_EQ(Used(second), 4_MiB);
  EXPECT_EQ(Used(router_.default_job()), 24_MiB);
  EXPECT_EQ(b.member().report().used_bytes, 2_MiB);
  EXPECT_EQ(daemon_.Held(query.domain()).count(), first.heap().report().reserved_bytes);
}

TEST_F(RouterTest, TheLegacyStreamCanHaveARouteUnderEitherHandle) {
  const Job job = router_.AddJob(client_.StartJob());
  const Route route = job.Attach(CU_STREAM_LEGACY);
  router_.Allocate(256, nullptr);
  EXPECT_EQ(Used(job), 256U);
  EXPECT_THROW((void)job.Attach(nullptr), membroker::Error);
}

TEST_F(RouterTest, AJobsCapAndAStreamsLimitRefuseOnlyTheirOwnStreams) {
  const Job job = router_.AddJob(client_.StartJob({.max = 64_MiB}));
  const Route capped = job.Attach(stream(0));
  const Route limited = job.Attach(stream(1), {.max = 1_MiB});
  EXPECT_THROW(router_.Allocate(65_MiB, stream(0)), membroker::OutOfMemory);
  EXPECT_THROW(router_.Allocate(2_MiB, stream(1)), membroker::OutOfMemory);
  EXPECT_NE(router_.Allocate(2_MiB, stream(0)), nullptr);
  EXPECT_NE(router_.Allocate(65_MiB, stream(2)), nullptr);
}

TEST_F(RouterTest, ABlockIsFreedOnAnyStream) {
  const Job first = router_.AddJob(client_.StartJob());
  const Job second = router_.AddJob(client_.StartJob());
  const Route a = first.Attach(stream(0));
  const Route b = first.Attach(stream(1));
  const Route c = second.Attach(stream(2));
  const std::vector<void*> streams = {stream(0), stream(1), stream(2), stream(3), nullptr};
  for (void* from : streams) {
    for (void* on : streams) {
      router_.Free(router_.Allocate(1000, from), on);
      EXPECT_EQ(Used(first) + Used(second) + Used(router_.default_job()), 0U);
    }
  }
  router_.Free(nullptr, stream(0));
  EXPECT_THROW(router_.Free(stream(9), stream(0)), membroker::Error);
}

TEST_F(RouterTest, AJobLastsUntilItsLastBlockIsFreed) {
  Route route = router_.AddJob(client_.StartJob()).Attach(stream(0));
  auto* const result = static_cast<char*>(router_.Allocate(1_MiB, stream(0)));
  void* other = router_.Allocate(1_MiB, stream(0));
  route.Detach();
  EXPECT_THROW(route.member(), membroker::Error);
  router_.Free(other, stream(0));
  result[0] = 1;
  EXPECT_TRUE(HasClients(2));

  router_.Allocate(256, stream(0));
  EXPECT_EQ(Used(router_.default_job()), 256U);
  router_.Free(result, stream(1));
  EXPECT_TRUE(HasClients(1));
}

TEST_F(RouterTest, ManyStreamsComeAndGo) {
  const Job job = router_.AddJob(client_.StartJob());
  for (size_t round = 0; round < 2; ++round) {
    std::vector<Route> routes;
    for (size_t i = round; i < 1500; i += 2) routes.push_back(job.Attach(stream(i)));
    for (size_t i = round; i < 1500; i += 100) {
      void* block = router_.Allocate(256, stream(i));
      EXPECT_EQ(routes[i / 2].member().report().used_bytes, 256U);
      router_.Free(block, stream(i));
    }
  }
  EXPECT_EQ(router_.default_job().heap().report().peak_used_bytes, 0U);
}

TEST_F(RouterTest, AFailureCallbackMayFreeThroughTheRouter) {
  const membroker::Client query = client_.StartJob({.max = 64_MiB});
  const Route route = router_.AddJob(query).Attach(stream(0));
  void* spillable = router_.Allocate(60_MiB, stream(0));
  query.OnFailure([&](uint64_t) {
    router_.Free(std::exchange(spillable, nullptr), stream(0));
    return membroker::kRetry;
  });
  EXPECT_NE(router_.Allocate(60_MiB, stream(0)), nullptr);
  EXPECT_EQ(spillable, nullptr);
}

TEST_F(RouterTest, AnAllocationWaitsAsLongAsTheRouterSays) {
  const Router patient(client_, {.wait = kPatience});
  membroker::Buffer obstacle = client_.Allocate(7_GiB);
  auto block = std::async(std::launch::async, [&] { return patient.Allocate(2_GiB, nullptr); });
  ASSERT_TRUE(Eventually([&] { return daemon_.Device().waiters == 1; }));
  obstacle.Free();
  EXPECT_NE(block.get(), nullptr);
}

TEST_F(RouterTest, BlocksStayIntactWhileTheirStreamsChangeJobs) {
  constexpr int kThreads = 3;
  std::atomic<bool> done = false;
  std::atomic<uint64_t> pairs = 0;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&, i] {
      for (; !done; ++pairs) {
        auto* const block = static_cast<int*>(router_.Allocate(512, stream(i)));
        *block = i;
        std::this_thread::yield();
        EXPECT_EQ(*block, i);
        router_.Free(block, stream((i + pairs) % kThreads));
      }
    });
  }
  for (int round = 0; round < 12; ++round) {
    const Route route = router_.AddJob(client_.StartJob()).Attach(stream(round % kThreads));
    EXPECT_TRUE(Eventually([&] { return route.member().report().peak_used_bytes > 0; }));
  }
  done = true;
  threads.clear();
  EXPECT_EQ(Used(router_.default_job()), 0U);
  EXPECT_TRUE(HasClients(1));
}

TEST(RouterOnStandInTest, ABlockFreedOnAnotherJobsBusyStreamIsNotReusedEarly) {
  FakeCuda::ForThisProcess();
  const TestDaemon daemon({.backend = TestBackend::kCuda});
  const auto client = membroker::Client::Connect({.socket = daemon.socket()});
  const GpuStream producer;
  const GpuStream consumer;
  const Router router(client);
  const Route a = router.AddJob(client.StartJob()).Attach(producer.get());
  const Route b = router.AddJob(client.StartJob()).Attach(consumer.get());
  void* block = router.Allocate(8_MiB, producer.get());
  const StreamBlock busy(consumer.get());
  router.Free(block, consumer.get());
  EXPECT_NE(router.Allocate(8_MiB, producer.get()), block);
}

}  // namespace
}  // namespace mb::test
