#include "tests/simulation/simulation.h"

#include <gtest/gtest.h>

namespace mb::core {
namespace {

TEST(SimulationTest, ASeedReplaysExactly) {
  const Outcome first = SimulateChaos(7, 20'000);
  EXPECT_EQ(first.violation, "");
  EXPECT_EQ(SimulateChaos(7, 20'000).digest, first.digest);
  EXPECT_NE(SimulateChaos(8, 20'000).digest, first.digest);
}

TEST(SimulationTest, ReachesEveryKindOfRefusalAndRecord) {
  std::map<std::string, uint64_t> counts;
  for (uint64_t seed = 1; seed <= 40; ++seed) {
    for (const auto& [name, count] : SimulateChaos(seed, 20'000).counts) counts[name] += count;
  }
  for (const char* name : {"refused: never_fits",
                           "refused: no_room",
                           "refused: queued",
                           "refused: deadlock",
                           "refused: frozen",
                           "refused: driver",
                           "refused: unhealthy",
                           "grant",
                           "free",
                           "wait",
                           "reclaim",
                           "death",
                           "ask",
                           "answer",
                           "quarantine",
                           "buffer_seal",
                           "buffer_open",
                           "buffer_close",
                           "buffer_removal",
                           "buffer_eviction",
                           "restart"}) {
    EXPECT_GT(counts[name], 0) << name;
  }
}

TEST(SimulationTest, HonestPeaksOfFourTimesTheBudgetAllFinish) {
  for (uint64_t seed = 1; seed <= 1000; ++seed) {
    ASSERT_EQ(SimulateBursts(seed).violation, "") << "replay with --bursts --seed=" << seed;
  }
}

TEST(SimulationTest, WithoutTheirPeaksTheSameBurstsDeadlockAndAreFreed) {
  uint64_t deadlocks = 0;
  for (uint64_t seed = 1; seed <= 300; ++seed) {
    Outcome outcome = SimulateBursts(seed, false);
    ASSERT_EQ(outcome.violation, "") << "seed " << seed;
    deadlocks += outcome.counts["refused: deadlock"];
  }
  EXPECT_GT(deadlocks, 300);
}

TEST(SimulationTest, ProcessesThatEachFitAloneAllFinishBySpilling) {
  for (uint64_t seed = 1; seed <= 300; ++seed) {
    ASSERT_EQ(SimulateSpills(seed, /*faults=*/false).violation, "") << "seed " << seed;
  }
}

TEST(SimulationTest, NoRestoreIsLostWhateverFails) {
  std::map<std::string, uint64_t> counts;
  for (uint64_t seed = 1; seed <= 300; ++seed) {
    const Outcome outcome = SimulateSpills(seed, /*faults=*/true);
    ASSERT_EQ(outcome.violation, "") << "replay with --spills --seed=" << seed;
    for (const auto& [name, count] : outcome.counts) counts[name] += count;
  }
  EXPECT_EQ(counts["host budget raised"], 0);
  for (const char* name : {"restore", "part", "drop", "silent", "restart", "suspended", "busy",
                           "host budget", "host full", "failed"}) {
    EXPECT_GT(counts[name], 0) << name;
  }
}

}  // namespace
}  // namespace mb::core
