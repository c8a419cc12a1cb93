// The pool against a simple model, and pools as clients meet them.

#include "daemon/core/model/pool.h"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <set>
#include <tuple>
#include <utility>

#include "daemon/core/model/core_state.h"
#include "tests/daemon/core/broker_fixture.h"
#include "tests/daemon/core/random.h"

namespace {
int allocations_until_failure = -1;
}

void* operator new(size_t size) {
  const bool fail = allocations_until_failure >= 0 && allocations_until_failure-- == 0;
  void* memory = fail ? nullptr : std::malloc(size);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }

namespace mb::core {
namespace {

using Segments = std::vector<IdleSegment>;

// The rules of the three policies over a plain list, oldest first.
struct ModelPool {
  Bytes Total() const {
    Bytes total;
    for (const IdleSegment& segment : idle) total += segment.size;
    return total;
  }

  uint64_t Buckets() const {
    std::set<Bytes> sizes;
    for (const IdleSegment& segment : idle) sizes.insert(segment.size);
    return limits.policy == PoolPolicy::kBestFit ? sizes.size() : 0;
  }

  bool Over() const {
    return limits.policy != PoolPolicy::kDirect &&
           (idle.size() > limits.max_cached_buffers || Total() > limits.max_cached_bytes ||
            Buckets() > limits.max_size_buckets);
  }

  // Among the first `count` segments.
  void Evict(size_t count) {
    size_t victim = 0;
    for (size_t at = 0; at < count && limits.policy == PoolPolicy::kBestFit; ++at) {
      if (idle[at].size > idle[victim].size) victim = at;
    }
    released.push_back(idle[victim]);
    idle.erase(idle.begin() + static_cast<ptrdiff_t>(victim));
    ++evicted;
  }

  void Put(const IdleSegment& segment) {
    if (ModelPool{limits, {segment}}.Over()) {
      ++rejected;
      return released.push_back(segment);
    }
    idle.push_back(segment);
    while (Over()) Evict(idle.size() - 1);
  }

  std::optional<IdleSegment> Take(uint32_t uid, Backing backing, Bytes size, Bytes most) {
    if (limits.policy == PoolPolicy::kDirect) most = size;
    auto pick = idle.end();
    for (auto at = idle.begin(); at != idle.end(); ++at) {
      if (at->uid != uid || at->backing != backing || at->size < size || at->size > most) continue;
      if (pick == idle.end() || (limits.policy == PoolPolicy::kBestFit && at->size < pick->size)) {
        pick = at;
      }
    }
    if (pick == idle.end()) return std::nullopt;
    const IdleSegment taken = *pick;
    idle.erase(pick);
    return taken;
  }

  void Miss(Bytes live_and_requested) {
    while (limits.policy == PoolPolicy::kDirect && !idle.empty() &&
           live_and_requested + Total() > limits.reclaim_at) {
      Evict(idle.size());
    }
  }

  PoolLimits limits;
  Segments idle;
  Segments released;
  uint64_t evicted = 0;
  uint64_t rejected = 0;
};

class PolicyTest : public ::testing::TestWithParam<PoolPolicy> {};

TEST_P(PolicyTest, MatchesTheModel) {
  for (uint64_t seed = 1; seed <= 60; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    Pool pool;
    ModelPool model;
    Segments released;
    const auto release = [&](const IdleSegment& segment) { released.push_back(segment); };
    Segments live;
    Bytes live_bytes;
    PoolReport peaks;
    for (uint64_t step = 0; step < 400; ++step) {
      if (step % 150 == 0) {
        model.limits = {GetParam(), MiB(random.Below(120)), random.Below(12), random.Below(6),
                        MiB(random.Below(200))};
        pool.SetLimits(model.limits, release);
        while (model.Over()) model.Evict(model.idle.size());
      } else if (live.empty() || random.OneIn(2)) {
        IdleSegment wanted{ChargeId{step}, kSegmentUnit * random.Between(1, 10),
                           static_cast<uint32_t>(random.Below(2)),
                           random.OneIn(3) ? Backing::kVmm : Backing::kIpc};
        const Bytes most = wanted.size + MiB(random.Below(12));
        const std::optional<IdleSegment> taken =
            pool.Take(wanted.uid, wanted.backing, wanted.size, most);
        ASSERT_EQ(taken, model.Take(wanted.uid, wanted.backing, wanted.size, most));
        if (!taken) pool.Miss(1, wanted.size, release);
        if (!taken) model.Miss(live_bytes + wanted.size);
        live.push_back(taken.value_or(wanted));
        live_bytes += live.back().size;
        pool.AddLive(live.back().size, live.back().size - Bytes(5), true);
      } else {
        std::swap(random.Pick(live), live.back());
        live_bytes -= live.back().size;
        pool.RemoveLive(live.back().size, live.back().size - Bytes(5), true);
        pool.Put(live.back(), release);
        model.Put(live.back());
        live.pop_back();
      }
      peaks.peak_cached_bytes = std::max(peaks.peak_cached_bytes, model.Total());
      peaks.peak_cached_buffers = std::max(peaks.peak_cached_buffers, model.idle.size());
      peaks.peak_cached_size_buckets = std::max(peaks.peak_cached_size_buckets, model.Buckets());
      peaks.peak_pages = std::max(peaks.peak_pages, live.size() + model.idle.size());

      const PoolReport& r = pool.report();
      ASSERT_EQ(Segments(pool.idle().begin(), pool.idle().end()), model.idle);
      ASSERT_EQ(std::exchange(released, {}), std::exchange(model.released, {}));
      ASSERT_EQ(std::tie(r.cached_bytes, r.cached_size_buckets, r.evicted_buffers,
                         r.rejected_buffers, r.reserved_bytes, r.padding_bytes),
                std::tuple(model.Total(), model.Buckets(), model.evicted, model.rejected,
                           live_bytes + model.Total(), Bytes(5 * live.size())));
      ASSERT_EQ(std::tie(r.peak_cached_bytes, r.peak_cached_buffers, r.peak_cached_size_buckets,
                         r.peak_pages),
                std::tie(peaks.peak_cached_bytes, peaks.peak_cached_buffers,
                         peaks.peak_cached_size_buckets, peaks.peak_pages));
    }
  }
}

TEST_P(PolicyTest, ASegmentThatCannotBeListedIsReleasedAndCounted) {
  for (int failing = 0;; ++failing) {
    Pool pool;
    int released = 0;
    const auto release = [&](const IdleSegment&) { ++released; };
    pool.SetLimits({GetParam(), GiB(1), 8, 8}, release);
    allocations_until_failure = failing;
    pool.Put({ChargeId{1}, MiB(2)}, release);
    if (std::exchange(allocations_until_failure, -1) >= 0) {
      EXPECT_GT(failing, 0);
      EXPECT_EQ(pool.report().cached_buffers, 1);
      break;
    }
    EXPECT_EQ(released, 1);
    EXPECT_EQ(pool.report().metadata_failures, 1);
    EXPECT_EQ(pool.Take(0, Backing::kIpc, MiB(2), MiB(2)), std::nullopt);
  }
}

INSTANTIATE_TEST_SUITE_P(Pool, PolicyTest,
                         ::testing::Values(PoolPolicy::kBestFit, PoolPolicy::kFirstFit,
                                           PoolPolicy::kDirect));

class PoolTest : public BrokerTest {
 protected:
  uint64_t DriverCalls() { return node().devices[0].calls; }
  v1::PoolReport Report() { return Domain("default").pool(); }
};

TEST_F(PoolTest, ReuseMakesNoDriverCallAndIsChargedAtItsRealSize) {
  const Caller client = Join("default");
  Free(client, Take(client, MiB(64)));
  EXPECT_EQ(Granted(Ask(client, MiB(40))).size, MiB(64));
  EXPECT_EQ(DriverCalls(), 1);
  EXPECT_EQ(Bytes(Device().held_bytes()), MiB(64));
  EXPECT_EQ(Bytes(Report().padding_bytes()), MiB(24));
  EXPECT_EQ(Bytes(Report().max_cached_bytes()), MiB(512));
}

TEST_F(PoolTest, ASegmentIsNotReusedIfItWastesMoreThanItServesOrTakesAnothersGuarantee) {
  const Caller client = Join("default");
  Free(client, Take(client, MiB(64)));
  EXPECT_EQ(Granted(Ask(client, MiB(30))).size, MiB(30));
  Set("other", Limits(GiB(8) - MiB(80)));
  EXPECT_EQ(Granted(Ask(client, MiB(40))).size, MiB(40));
}

TEST_F(PoolTest, OnlyTheSameUserGetsASegmentAndOnlyAfterAConfirmedUnmap) {
  const Caller owner = Join("default", 1);
  const GrantedCharge first = Granted(Ask(owner, MiB(64)));
  Free(owner, first.id);
  EXPECT_NE(Granted(Ask(Join("default", 2), MiB(64))).memory, first.memory);
  const GrantedCharge again = Granted(Ask(owner, MiB(64)));
  EXPECT_EQ(again.memory, first.memory);
  EXPECT_TRUE(Free(owner, {.charges = {again.id}, .unmapped = false}).ok());
  EXPECT_FALSE(node().devices[0].memory.contains(first.memory));
}

TEST_F(PoolTest, IdleSegmentsNeverStandInTheWayOfTheCap) {
  Set("default", Limits({}, MiB(1024)));
  const Caller client = Join("default");
  Free(client, Take(client, MiB(256)));
  Take(client, MiB(1024));
  EXPECT_EQ(node().devices[0].backed, MiB(1024));
}

TEST_F(PoolTest, HoldsDeferFreesUntilTheLastEndsWithItsProcess) {
  const Caller client = Join("default");
  const Caller holder = Join("default");
  const ReuseHoldId own = *broker().BeginHold(client, {}, 0);
  EXPECT_TRUE(broker().BeginHold(holder, {}, 0).ok());
  const GrantedCharge first = Granted(Ask(client, MiB(64)));
  Free(client, first.id);
  EXPECT_TRUE(broker().EndHold(client, {}, own).ok());
  EXPECT_EQ(Bytes(Report().deferred_bytes()), MiB(64));
  EXPECT_EQ(Bytes(Device().held_bytes()), MiB(64));
  EXPECT_NE(Granted(Ask(client, MiB(64))).memory, first.memory);
  Die(holder);
  EXPECT_EQ(Report().reuse_holds(), 0);
  EXPECT_EQ(Report().peak_deferred_buffers(), 1);
  EXPECT_EQ(Granted(Ask(client, MiB(64))).memory, first.memory);
}

TEST_F(PoolTest, ADirectPoolReleasesJustEnoughOnAMissAndNeverRefuses) {
  Set("default",
      {.pool = PoolPolicy::kDirect, .max_cached_buffers = 0, .reclaim_at = SizeSpec(MiB(100))});
  const Caller client = Join("default");
  for (const uint64_t size : {20, 30, 40}) Free(client, Take(client, MiB(size)));
  EXPECT_EQ(Bytes(Report().cached_bytes()), MiB(90));
  Take(client, MiB(28));
  EXPECT_EQ(Bytes(Report().cached_bytes()), MiB(70));
  Take(client, MiB(40));
  EXPECT_EQ(Report().hits(), 1);
  const CallId trim = node().NextCall();
  broker().TrimPool(trim, client, 0);
  Settle();
  EXPECT_EQ(std::get<Released>(node().answers.at(trim)).bytes, MiB(30));
  Take(client, GiB(1));
}

TEST_F(PoolTest, ALazySegmentCountsOnceTowardsTheWatermark) {
  Set("default", {.pool = PoolPolicy::kDirect, .reclaim_at = SizeSpec(MiB(100))});
  const Caller client = Join("default");
  Free(client, Take(client, MiB(20)));
  for (const auto& [size, cached] : {std::pair(MiB(60), MiB(20)), {MiB(30), Bytes()}}) {
    const ChargeId lazy = Granted(Ask(client, {.kind = ChargeKind::kLazySegment, .size = size})).id;
    EXPECT_EQ(State(Ask(client, {.target = lazy})), "granted");
    EXPECT_EQ(Bytes(Report().cached_bytes()), cached);
  }
}

TEST_F(PoolTest, ALargerSegmentNeverTakesTheLastOfTheRoom) {
  Set("default", Limits({}, MiB(128)));
  const Caller client = Join("default");
  Free(client, Take(client, MiB(128)));
  EXPECT_EQ(Granted(Ask(client, MiB(64))).size, MiB(64));
}

TEST_F(PoolTest, ADryRunTellsItsPeakWithoutTheDriverOrTheLedger) {
  const Caller client = Join("default");
  const auto lazy = [&](Bytes size) {
    return Granted(Ask(client, {.kind = ChargeKind::kLazySegment, .size = size})).id;
  };
  const ChargeId small = lazy(MiB(3));
  Free(client, lazy(GiB(20)));
  EXPECT_EQ(broker().GetUsage(client, 0)->peak, GiB(20) + MiB(4));
  EXPECT_EQ(Report().unmapped_pages(), 1);
  EXPECT_EQ(Bytes(Device().held_bytes()), Bytes());
  EXPECT_EQ(DriverCalls(), 0);

  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_EQ(Granted(Ask(client, {.target = small})).id, small);
  }
  EXPECT_EQ(Report().unmapped_pages(), 0);
  EXPECT_EQ(Bytes(Device().held_bytes()), MiB(4));
  EXPECT_EQ(DriverCalls(), 1);
}

TEST_F(PoolTest, AFailedReleaseQuarantinesItsBytesAndTheRestIsServed) {
  const Caller client = Join("default");
  const ChargeId id = Take(client, GiB(3));
  node().devices[0].fail_next_release = absl::InternalError("the driver broke");
  EXPECT_TRUE(Free(client, {.charges = {id}}).ok());
  EXPECT_EQ(Bytes(Device().quarantined_bytes()), GiB(3));
  EXPECT_EQ(Bytes(Device().held_bytes()), GiB(3));
  EXPECT_EQ(Device().unhealthy(), "");

  // A request that would need those bytes holds nobody up.
  const CallId waiter = Ask(Join("default"), GiB(6), std::chrono::hours(1));
  Advance(std::chrono::minutes(1));
  Take(client, GiB(5));
  EXPECT_EQ(State(waiter), "waiting");
  EXPECT_EQ(State(Ask(client, MiB(2))), "no_room");
}

TEST_F(PoolTest, WhileTheDriverHangsEachRequestWaitsUntilItsOwnDeadline) {
  const Caller holder = Join("default");
  const ChargeId id = Take(holder, GiB(8));
  const CallId patient = Ask(Join("default"), GiB(1), std::chrono::hours(1));
  broker().OnDeviceHealth(0, "the driver hangs", /*hangs=*/true);
  const CallId late = Ask(Join("default"), GiB(1), std::chrono::hours(1));
  const CallId brief = Ask(Join("default"), GiB(1), std::chrono::minutes(1));
  EXPECT_EQ(State(Ask(holder, GiB(1))), "unhealthy");
  Free(holder, id);

  Advance(std::chrono::seconds(59));
  EXPECT_EQ(State(brief), "waiting");
  Advance(std::chrono::seconds(1));
  EXPECT_EQ(State(brief), "unhealthy");
  EXPECT_EQ(State(patient), "waiting");

  broker().OnDeviceHealth(0, "");
  Settle();
  EXPECT_EQ(State(patient), "granted");
  EXPECT_EQ(State(late), "granted");
}

TEST_F(PoolTest, WaitersAreToldOnceAHungDeviceTurnsOutToBeLost) {
  broker().OnDeviceHealth(0, "the driver hangs", /*hangs=*/true);
  const CallId waiter = Ask(Join("default"), GiB(1), std::chrono::hours(1));
  EXPECT_EQ(State(waiter), "waiting");
  broker().OnDeviceHealth(0, "it is lost");
  EXPECT_EQ(State(waiter), "unhealthy");
}

}  // namespace
}  // namespace mb::core
