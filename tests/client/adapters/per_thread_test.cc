// A program of which another file is built with per-thread default streams.

#include "membroker/adapters/router.hpp"
#include "tests/client/adapters/fixture.h"

namespace mb::test {
namespace {

using PerThreadTest = AdapterTest;

TEST_F(PerThreadTest, NullIsTheThreadsOwnStreamAndNotTheLegacyOne) {
  const membroker::Router router(client_);
  const membroker::Job job = router.AddJob(client_);
  const membroker::Route own = job.Attach(PerThreadStream());
  const membroker::Route legacy = job.Attach(LegacyStream());

  void* block = router.Allocate(512, nullptr);
  EXPECT_EQ(own.member().report().used_bytes, 512U);
  router.Allocate(256, LegacyStream());
  EXPECT_EQ(legacy.member().report().used_bytes, 256U);
  router.Free(block, nullptr);
  EXPECT_EQ(own.member().report().used_bytes, 0U);
  EXPECT_NE(router.Allocate(512, LegacyStream()), block) << "it was freed on another stream";
}

TEST_F(PerThreadTest, ARouteForNullLeavesTheLegacyStreamAlone) {
  const membroker::Router router(client_);
  const membroker::Route route = router.AddJob(client_).Attach(nullptr);
  router.Allocate(512, PerThreadStream());
  router.Allocate(256, LegacyStream());
  EXPECT_EQ(route.member().report().used_bytes, 512U);
}

}  // namespace
}  // namespace mb::test
