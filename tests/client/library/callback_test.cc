// The failure and pressure callbacks.

#include <algorithm>
#include <atomic>
#include <csignal>
#include <memory>
#include <thread>
#include <vector>

#include "tests/client/library/fixture.h"
#include "tests/support/backing_calls.h"

namespace mb::test {
namespace {

using membroker::FailureInfo;
using membroker::kDecline;
using membroker::kRetry;
using membroker::kTrimAndRetry;
using Texts = std::vector<std::string>;

// The client's domain is full.
class FailureCallbackTest : public LibraryTest {
 protected:
  Texts Actions() const {
    Texts actions;
    for (const EventRecord& record : daemon_.Failures()) actions.push_back(record.action);
    return actions;
  }

  Client client_ = Connect();
  Buffer filler_ = client_.Allocate(1_GiB);
};

TEST_F(FailureCallbackTest, WithoutOneARefusalIsRecordedWithNoAction) {
  Refused(client_, 2_MiB);
  EXPECT_EQ(Actions(), Texts{""});
}

TEST_F(FailureCallbackTest, EndlessRetriesStopAtEight) {
  std::vector<uint32_t> attempts;
  client_.OnFailure([&](const FailureInfo& failure) {
    attempts.push_back(failure.callback_attempt);
    return kRetry;
  });
  EXPECT_EQ(Refused(client_, 2_MiB).failure().callback_attempt, 8);
  EXPECT_EQ(attempts, (std::vector<uint32_t>{1, 2, 3, 4, 5, 6, 7, 8}));
  EXPECT_EQ(Actions(), Texts(8, "retry"));
}

TEST_F(FailureCallbackTest, ReservationsAndHeapsGoThroughTheSameAttempts) {
  int calls = 0;
  client_.OnFailure([&](const FailureInfo& failure) {
    EXPECT_EQ(failure.requested_bytes, 1000);
    EXPECT_EQ(failure.trim_retry_count, calls++ % 8);
    return kTrimAndRetry;
  });
  EXPECT_THROW(client_.Reserve(1000), membroker::OutOfMemory);
  const membroker::Heap heap(client_);
  EXPECT_THROW(heap.Allocate(1000, nullptr), membroker::OutOfMemory);
  EXPECT_EQ(Actions(), Texts(16, "trim_and_retry"));
}

TEST_F(FailureCallbackTest, ItFreesBeforeTheRequestQueues) {
  client_.OnFailure([&, allocating = std::this_thread::get_id()](const FailureInfo&) {
    EXPECT_EQ(std::this_thread::get_id(), allocating);
    filler_.Free();
    return kRetry;
  });
  EXPECT_EQ(client_.Allocate(2_MiB, {.wait = membroker::kForever}).size(), 2_MiB);
  EXPECT_EQ(Actions(), Texts{"retry"});
}

TEST_F(FailureCallbackTest, AnAllocationInsideItDoesNotRecurse) {
  int calls = 0;
  Buffer smaller;
  client_.OnFailure([&](const FailureInfo&) {
    ++calls;
    Refused(client_, 4_MiB);
    filler_.Free();
    smaller = client_.Allocate(4_MiB);
    return kRetry;
  });
  const Buffer buffer = client_.Allocate(2_MiB);
  EXPECT_EQ(calls, 1);
  EXPECT_EQ(Held(), 6_MiB);
}

TEST_F(FailureCallbackTest, OneThatThrowsIsLatchedUntilAnotherIsInstalled) {
  int calls = 0;
  EXPECT_EQ(client_.OnFailure([&](const FailureInfo&) { throw ++calls; }), 1);
  Refused(client_, 2_MiB);
  Refused(client_, 2_MiB);
  EXPECT_EQ(calls, 1);
  EXPECT_EQ(Reported("callback_latched"), "true");

  EXPECT_EQ(client_.OnFailure([](const FailureInfo&) { return kDecline; }), 2);
  Refused(client_, 2_MiB);
  EXPECT_EQ(Actions(), (Texts{"callback_panicked", "callback_panicked", "decline"}));
  EXPECT_EQ(client_.ReadRing(membroker::Ring::kFailures, 2).event.value().callback_generation, 1);
  EXPECT_EQ(client_.ReadRing(membroker::Ring::kFailures, 3).event.value().callback_generation, 2);
  EXPECT_EQ(Reported("callback_latched"), "false");
  EXPECT_EQ(Reported("callback_generation"), "2");
}

TEST_F(FailureCallbackTest, TheSimpleFormAndUnknownAnswersDecline) {
  uint64_t seen = 0;
  client_.OnFailure([&](uint64_t bytes) { seen = bytes; });
  Refused(client_, 12345);
  EXPECT_EQ(seen, 12345);
  client_.OnFailure([](const FailureInfo&) { return membroker::Action{77}; });
  Refused(client_, 2_MiB);
  client_.OnFailure(nullptr);
  Refused(client_, 2_MiB);
  EXPECT_EQ(Actions(), (Texts{"decline", "decline", ""}));
}

TEST_F(FailureCallbackTest, AfterItDeclinesTheRequestQueues) {
  client_.OnFailure([](const FailureInfo&) { return kDecline; });
  std::future<Buffer> waiter = AllocateInBackground(client_, 2_MiB);
  ASSERT_TRUE(SomeoneWaits());
  EXPECT_EQ(Actions(), Texts{"decline"});
  filler_.Free();
  EXPECT_EQ(waiter.get().size(), 2_MiB);
}

TEST_F(FailureCallbackTest, TheLastAttemptQueues) {
  client_.OnFailure([](const FailureInfo&) { return kRetry; });
  std::future<Buffer> waiter = AllocateInBackground(client_, 2_MiB);
  ASSERT_TRUE(Eventually([&] { return Actions().size() == 7; }));
  ASSERT_TRUE(SomeoneWaits());
  filler_.Free();
  EXPECT_EQ(waiter.get().size(), 2_MiB);
}

TEST_F(FailureCallbackTest, WhatCanNeverFitIsDeclinedOnce) {
  client_.OnFailure([](const FailureInfo&) { return kDecline; });
  Refused(client_, 2_GiB, {.wait = membroker::kForever});
  EXPECT_EQ(Actions(), Texts{"decline"});
}

TEST_F(FailureCallbackTest, ItMayReplaceItselfWhileItRuns) {
  auto state = std::make_shared<int>(0);
  const std::weak_ptr<int> alive = state;
  client_.OnFailure([&, state = std::move(state)](const FailureInfo&) {
    client_.OnFailure([](const FailureInfo&) { return kDecline; });
    EXPECT_FALSE(alive.expired());
    return kRetry;
  });
  Refused(client_, 2_MiB);
  EXPECT_TRUE(alive.expired());
  EXPECT_EQ(Actions(), (Texts{"retry", "decline"}));
}

TEST_F(FailureCallbackTest, ASteadyFlowOfParkedFreesDoesNotUseUpItsAttempts) {
  // Passes at the nth time that the allocating thread asks.
  struct Gate final : membroker::Gate {
    explicit Gate(int nth) : left(nth) {}
    bool Passed() override { return std::this_thread::get_id() == allocating && --left <= 0; }
    void Wait() override {}
    int left;
    const std::thread::id allocating = std::this_thread::get_id();
  };
  const membroker::Parked parked(client_);
  for (int nth = 1; nth <= 16; ++nth) parked.Park(std::make_unique<Gate>(nth), nth);
  client_.OnFailure([&](const FailureInfo& failure) {
    EXPECT_LE(failure.callback_attempt, 2);
    filler_.Free();
    return kRetry;
  });
  EXPECT_NO_THROW(client_.Allocate(2_MiB));
  parked.Drain();
}

// A heap of one segment, in a domain that a neighbour has filled.
class FullHeapTest : public LibraryTest {
 protected:
  Client neighbour_ = Connect();
  Buffer filler_ = neighbour_.Allocate(960_MiB);
  Client client_ = Connect();
  membroker::Heap heap_{client_};
  membroker::Member member_ = heap_.Attach(nullptr);
  void* half_ = [&] {
    member_.Free(member_.Allocate(64_MiB));
    return member_.Allocate(32_MiB);
  }();
};

TEST_F(FullHeapTest, WhatItCanServeItselfPressesNobodyAndRecordsNoFailure) {
  std::atomic<int> asked = 0;
  neighbour_.OnPressure([&](const membroker::Pressure&) { ++asked; });
  EXPECT_NE(member_.Allocate(1_KiB), nullptr);
  neighbour_.OnPressure(nullptr);
  EXPECT_EQ(asked, 0);
  EXPECT_EQ(daemon_.Failures().size(), 0);
}

TEST_F(FullHeapTest, ItServesWhatItCanWithoutTheDaemon) {
  daemon_.Signal(SIGKILL);
  EXPECT_NE(member_.Allocate(1_KiB), nullptr);
}

TEST_F(FullHeapTest, AFreeInsideItServesAQueuedRequest) {
  member_.Allocate(32_MiB);
  // Another process that does not wait keeps the daemon from seeing a deadlock.
  filler_.Free();
  Actor other(daemon_, "capped");
  ASSERT_EQ(other.Do("allocate", 960_MiB), "ok");
  std::future<void*> waiter =
      std::async(std::launch::async, [&] { return member_.Allocate(8_MiB, kPatience); });
  ASSERT_TRUE(SomeoneWaits());
  member_.Free(half_);
  void* block = waiter.get();
  EXPECT_EQ(daemon_.Failures().size(), 0) << "it waited until its deadline";
  EXPECT_EQ(daemon_.Device().waiters, 0);
  // Chunks may reach the request through the daemon too, which asks for them as they become idle.
  if (TestHeapBacking() == Backing::kVmm) return;
  EXPECT_EQ(block, half_);
  EXPECT_EQ(Held(), 1_GiB);
}

using LimitTest = LibraryTest;

TEST_F(LimitTest, AMaxWithoutAUnitIsRefused) {
  const membroker::Heap heap(Connect());
  const membroker_member_options options{sizeof options, {.value = 4096}};
  membroker_member* scope = nullptr;
  EXPECT_EQ(membroker_heap_open_scope(heap.get(), &options, &scope),
            MEMBROKER_ERROR_INVALID_ARGUMENT);
}

TEST_F(LimitTest, AMembersRefusalReachesTheRingAndStatusWithoutACallback) {
  const Client client = Connect();
  const membroker::Heap heap(client);
  const membroker::Member member = heap.Attach(nullptr, {.max = 1_MiB, .name = "scan"});
  member.Allocate(768_KiB);
  const FailureInfo failure =
      Thrown<membroker::OutOfMemory>([&] { member.Allocate(512_KiB); }).failure();
  EXPECT_EQ(failure.source, membroker::Source::kReservationLimit);
  EXPECT_EQ(failure.reason, membroker::Reason::kMemberLimit);
  EXPECT_EQ(failure.shortfall_bytes, 256_KiB);

  const membroker::Event record = client.ReadRing(membroker::Ring::kFailures, 1).event.value();
  EXPECT_EQ(record.action, std::nullopt);
  EXPECT_EQ(record.failure.value().allocation_domain.value().member_id, member.id());
  EXPECT_EQ(record.failure.value().pool_usage.value().used_current_bytes, 768_KiB);
  EXPECT_EQ(Reported("heaps/0/members/0/name"), "scan");
  EXPECT_EQ(Reported("heaps/0/members/0/refusals"), "1");
}

TEST_F(LimitTest, AScopesRefusalRunsTheCallback) {
  const Client client = Connect("shelf");
  const membroker::Heap heap(client);
  const membroker::Scope scope = heap.OpenScope({.max = 1_MiB});
  void* entry = scope.Allocate(1_MiB, nullptr);
  client.OnFailure([&](const FailureInfo&) {
    if (entry == nullptr) return kDecline;
    scope.Free(std::exchange(entry, nullptr), nullptr);
    return kRetry;
  });
  scope.Allocate(1_MiB, nullptr);
  EXPECT_THROW(scope.Allocate(1_MiB, nullptr, membroker::kForever), membroker::OutOfMemory);

  const std::vector<EventRecord> records = daemon_.Failures();
  ASSERT_EQ(records.size(), 2);
  EXPECT_EQ(records[0].source, "allocation_limit");
  EXPECT_EQ(records[0].action, "retry");
  EXPECT_EQ(records[1].action, "decline");
}

using ReclaimTest = EachBackendTest;
MB_ON_EACH_BACKEND(ReclaimTest);

TEST_P(ReclaimTest, TheRequestersOwnIdleHeapMakesRoom) {
  const Client client = Connect();
  const membroker::Heap heap(client);
  heap.Free(heap.Allocate(256_MiB, nullptr), nullptr);
  ASSERT_GE(Held(), 256_MiB);
  EXPECT_EQ(client.Allocate(1_GiB).size(), 1_GiB);
}

TEST_P(ReclaimTest, AnotherProcesssIdleHeapMakesRoom) {
  Actor other(daemon_, "capped");
  ASSERT_EQ(other.Do("block", 256_MiB), "ok");
  ASSERT_EQ(other.Do("free-block"), "ok");
  ASSERT_GE(Held(), 256_MiB);
  EXPECT_EQ(Connect().Allocate(1_GiB).size(), 1_GiB);
}

TEST_P(ReclaimTest, TheDaemonsPoolMakesRoom) {
  const Client client = Connect("pooled");
  client.Allocate(256_MiB).Free();
  ASSERT_EQ(daemon_.Device().cached, MiB(256));
  EXPECT_EQ(client.Allocate(1_GiB).size(), 1_GiB);
}

TEST_P(ReclaimTest, MemoryThatBecomesIdleLaterReachesTheWaiter) {
  Actor other(daemon_, "capped");
  ASSERT_EQ(other.Do("block", 768_MiB), "ok");
  const Client client = Connect();
  std::future<Buffer> waiter = AllocateInBackground(client, 512_MiB);
  const auto count = [&](const std::string& kind) {
    return std::ranges::count(daemon_.Activity(), kind, &EventRecord::kind);
  };
  ASSERT_TRUE(Eventually([&] { return count("answer") == 1; }));
  ASSERT_EQ(other.Do("free-block"), "ok");
  EXPECT_EQ(waiter.get().size(), 512_MiB);
  EXPECT_EQ(count("ask"), 1);
}

class CrossingFreeTest : public LibraryTest {
 protected:
  CrossingFreeTest() : LibraryTest(TestBackend::kCuda) {}
};

TEST_F(CrossingFreeTest, AFreeThatTheDaemonCountedBeforeItAskedPaysNothingOfTheAsk) {
  const Client owner = Connect();
  const Client client = Connect();
  const membroker::Heap heap(owner);
  void* block = heap.Allocate(256_MiB, nullptr);
  Buffer too_large_to_pool = owner.Allocate(600_MiB);
  // The daemon credits a free at once, but answers it only when the driver has the memory back.
  FakeCuda::ForThisProcess().Stall(daemon_.pid(), DriverCalls().release);
  std::future<void> freed = std::async(std::launch::async, [&] { too_large_to_pool.Free(); });
  EXPECT_TRUE(Eventually([&] { return Held() == 256_MiB; }));
  std::future<Buffer> waiter = AllocateInBackground(client, 1_GiB);
  EXPECT_TRUE(Eventually(
      [&] { return std::ranges::count(daemon_.Activity(), "answer", &EventRecord::kind) == 1; }));
  FakeCuda::ForThisProcess().ClearFaults();
  freed.get();
  heap.Free(block, nullptr);
  EXPECT_EQ(waiter.get().size(), 1_GiB);
}

TEST_P(ReclaimTest, AHeapKeepsItsIdleMemoryOnceNobodyWaits) {
  const Client owner = Connect();
  const membroker::Heap heap(owner);
  void* block = heap.Allocate(768_MiB, nullptr);
  Refused(Connect(), 512_MiB);
  // Notices arrive in order, so the relief is on its way before this report is.
  ASSERT_EQ(Reported("heaps/0/reserved_bytes"), std::to_string(768_MiB));
  heap.Free(block, nullptr);
  EXPECT_EQ(Reported("heaps/0/reserved_bytes"), std::to_string(768_MiB));
}

TEST_P(ReclaimTest, ThePressureCallbackFreesOnAThreadOfTheLibrary) {
  const Client owner = Connect();
  const membroker::Heap heap(owner);
  void* block = heap.Allocate(768_MiB, nullptr);
  std::promise<membroker::Pressure> asked;
  owner.OnPressure([&, test = std::this_thread::get_id()](const membroker::Pressure& pressure) {
    EXPECT_NE(std::this_thread::get_id(), test);
    heap.Free(block, nullptr);
    owner.OnPressure(nullptr);
    asked.set_value(pressure);
  });
  const uint64_t held = Held();
  Actor other(daemon_, "capped");
  ASSERT_EQ(other.Do("allocate", 512_MiB), "ok");
  const membroker::Pressure pressure = asked.get_future().get();
  EXPECT_EQ(pressure.bytes, held + 512_MiB - 1_GiB);
  EXPECT_EQ(pressure.device, 0);
  owner.OnPressure(nullptr);
}

TEST_P(ReclaimTest, APressureCallbackThatThrowsIsAskedAgain) {
  const Client owner = Connect();
  Buffer held = owner.Allocate(768_MiB);
  std::atomic<int> calls = 0;
  owner.OnPressure([&](const membroker::Pressure&) {
    if (++calls == 1) throw std::runtime_error("not now");
    held.Free();
  });
  const Client client = Connect();
  Refused(client, 512_MiB);
  EXPECT_EQ(client.Allocate(512_MiB, {.wait = kPatience}).size(), 512_MiB);
  owner.OnPressure(nullptr);
}

TEST_P(ReclaimTest, APressureCallbackThatAllocatesDoesNotWaitForItself) {
  const Client owner = Connect();
  Buffer held = owner.Allocate(768_MiB);
  Buffer smaller;
  std::atomic<int> calls = 0;
  owner.OnPressure([&](const membroker::Pressure&) {
    if (++calls > 1) return;
    // Only this callback could make room for it.
    Refused(owner, 512_MiB);
    held.Free();
    smaller = owner.Allocate(256_MiB);
  });
  EXPECT_EQ(Connect().Allocate(512_MiB, {.wait = kPatience}).size(), 512_MiB);
  owner.OnPressure(nullptr);
  EXPECT_EQ(smaller.size(), 256_MiB);
}

TEST_P(ReclaimTest, ClosingAClientWaitsForItsRunningPressureCallback) {
  Client owner = Connect();
  const Buffer held = owner.Allocate(768_MiB);
  std::promise<void> entered;
  std::promise<void> leave;
  std::atomic<bool> returned = false;
  owner.OnPressure([&](const membroker::Pressure&) {
    entered.set_value();
    leave.get_future().wait();
    returned = true;
  });
  const Client client = Connect();
  std::future<Buffer> refused = std::async([&] { return client.Allocate(512_MiB); });
  entered.get_future().wait();
  std::future<bool> closing = std::async([&] {
    owner = {};
    return returned.load();
  });
  EXPECT_EQ(closing.wait_for(50ms), std::future_status::timeout);
  leave.set_value();
  EXPECT_TRUE(closing.get());
  EXPECT_THROW(refused.get(), membroker::OutOfMemory);
}

}  // namespace
}  // namespace mb::test
