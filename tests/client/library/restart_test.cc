// The library across the daemon's death.

#include <sys/socket.h>

#include <atomic>
#include <cstring>
#include <mutex>

#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"
#include "tests/client/library/fixture.h"
#include "tests/support/forget.h"

namespace mb::test {
namespace {

using membroker::Heap;

Instant TimeNow() { return SystemClock().Now(); }

template <typename Future>
bool StaysPending(const Future& future) {
  return future.wait_for(200ms) == std::future_status::timeout;
}

class RestartTest : public LibraryTest {
 protected:
  using LibraryTest::LibraryTest;

  bool Settles(uint64_t held, const std::string& domain = "capped") const {
    return Eventually([&] { return Held(domain) == held; });
  }
  void RestartForgetting() {
    KillAndForget(daemon_);
    daemon_.Restart();
  }

  const Client client_ = Connect();
};

TEST_F(RestartTest, WithoutTheDaemonMemoryAndTheWarmPathStay) {
  const Buffer buffer = client_.Allocate(2_MiB);
  std::memset(buffer.data(), 7, 4096);
  const Heap heap(client_);
  heap.Free(heap.Allocate(1_MiB, nullptr), nullptr);
  Refused(client_, 2_GiB);
  daemon_.Stop(SIGKILL);

  const membroker::InterruptScope never_waits([] { return true; });
  const membroker::Member member = heap.Attach(nullptr, {.max = 2_MiB});
  for (int i = 0; i < 100; ++i) member.Free(member.Allocate(1_MiB));
  Thrown<membroker::OutOfMemory>([&] { member.Allocate(4_MiB); });
  EXPECT_EQ(static_cast<const char*>(buffer.data())[4095], 7);
  EXPECT_EQ(client_.ReadRing(membroker::Ring::kFailures, 1).state,
            membroker::ReadState::kAvailable);
}

TEST_F(RestartTest, AColdRequestWaitsUntilItsDeadlineAndThenSaysWhy) {
  daemon_.Stop(SIGKILL);
  const auto fails_after = [&](Duration wait, Duration least) {
    const Instant began = TimeNow();
    const membroker::Error error = Thrown([&] { client_.Allocate(2_MiB, {.wait = wait}); });
    EXPECT_GE(TimeNow() - began, least);
    EXPECT_EQ(error.code(), MEMBROKER_ERROR_NO_DAEMON);
    EXPECT_TRUE(Mentions(error.what(), daemon_.socket() + "' has gone"));
  };
  std::future<void> by_default = std::async(std::launch::async, fails_after, 0s, 5s);
  fails_after(300ms, 300ms);
  by_default.get();
}

TEST_F(RestartTest, ASocketThatNobodyServesCountsAsNoDaemon) {
  daemon_.Stop();
  // As a service manager holds it between two daemons.
  const UniqueFd held = ListenUnix(daemon_.socket(), SOCK_STREAM).value();
  const membroker::Error error = Thrown([&] { client_.Allocate(2_MiB, {.wait = 500ms}); });
  EXPECT_TRUE(Mentions(error.what(), "has not returned"));
}

TEST_F(RestartTest, RequestsOfEveryKindAreServedByTheNextDaemon) {
  for (const int signal : {SIGKILL, SIGTERM}) {
    Buffer filler = client_.Allocate(768_MiB);
    const Buffer lazy = client_.Allocate(2_MiB, {.lazy = true});
    const membroker::Reservation reservation = client_.Reserve(100);
    std::future<Buffer> queued = AllocateInBackground(client_, 512_MiB);
    ASSERT_TRUE(SomeoneWaits());
    daemon_.Stop(signal);

    client_.OnFailure([](const membroker::FailureInfo&) { return membroker::kDecline; });
    const Heap heap(client_);
    std::vector<std::future<void>> calls;
    for (const std::function<void()>& call : std::initializer_list<std::function<void()>>{
             [&] { client_.Allocate(2_MiB); }, [&] { lazy.Resolve(); },
             [&] { reservation.Grow(20); }, [&] { heap.Allocate(256, nullptr); },
             [&] { client_.GetUsage(); }, [&] { client_.StartJob(); }, [&] { Connect(); },
             [&] { membroker::SharedBuffer::Create(client_, "table"); }}) {
      calls.push_back(std::async(std::launch::async, call));
    }
    EXPECT_TRUE(StaysPending(calls.front()));
    daemon_.Restart();
    for (std::future<void>& call : calls) EXPECT_NO_THROW(call.get());
    EXPECT_TRUE(SomeoneWaits());
    filler.Free();
    EXPECT_EQ(queued.get().size(), 512_MiB);
    EXPECT_EQ(Held(), 2_MiB + 120 + heap.report().reserved_bytes);
    client_.OnFailure(nullptr);
  }
}

TEST_F(RestartTest, AWaitForTheDaemonCanBeInterrupted) {
  daemon_.Stop(SIGKILL);
  int checks = 0;
  const membroker::InterruptScope scope([&] { return ++checks % 3 == 0; });
  EXPECT_EQ(Thrown([&] { client_.Allocate(2_MiB, {.wait = membroker::kForever}); }).code(),
            MEMBROKER_ERROR_CANCELLED);
  EXPECT_EQ(Thrown([&] { client_.GetUsage(); }).code(), MEMBROKER_ERROR_CANCELLED);
}

TEST_F(RestartTest, AHeapRequestIsServedByAFreeWhileTheDaemonIsAway) {
  const Heap heap(client_);
  void* block = heap.Allocate(256_MiB, nullptr);
  daemon_.Stop(SIGKILL);
  std::future<void*> waiter = std::async(
      std::launch::async, [&] { return heap.Allocate(256_MiB, nullptr, membroker::kForever); });
  EXPECT_TRUE(StaysPending(waiter));
  heap.Free(block, nullptr);
  EXPECT_EQ(waiter.get(), block);
}

TEST_F(RestartTest, FreesNeverFailAndArriveByThemselves) {
  const Buffer kept = client_.Allocate(4_MiB);
  for (const int signal : {SIGKILL, SIGTERM, SIGSTOP}) {
    Client job = Client::Connect(
        {.socket = daemon_.socket(), .domain = "capped", .job = membroker::JobOptions{}});
    std::vector<Buffer> buffers(50);
    for (Buffer& buffer : buffers) buffer = job.Allocate(2_MiB);
    const membroker::Reservation reservation = client_.Reserve(100);
    signal == SIGSTOP ? daemon_.Signal(signal) : static_cast<void>(daemon_.Stop(signal));

    const Instant began = TimeNow();
    for (Buffer& buffer : buffers) EXPECT_NO_THROW(buffer.Free());
    EXPECT_NO_THROW(reservation.Shrink(30));
    job = {};
    EXPECT_LT(TimeNow() - began, kPatience) << "each free has waited for the daemon";
    signal == SIGSTOP ? daemon_.Signal(SIGCONT) : daemon_.Restart();
    EXPECT_TRUE(Settles(4_MiB + 70)) << Held();
    EXPECT_TRUE(Eventually([&] { return daemon_.Device().clients.size() == 1; }));
  }
}

TEST_F(RestartTest, AnIdleClientReconnectsByItself) {
  const Buffer buffer = client_.Allocate(2_MiB);
  daemon_.Restart();
  EXPECT_TRUE(Eventually([&] {
    const std::string status = daemon_.CliOutput({"status", "--json"});
    return JsonAt(status, "/devices/0/clients/0/detached") == "false";
  }));
}

TEST_F(RestartTest, CallbacksOffersAndSubscriptionsStayRegistered) {
  std::atomic<int> failures = 0;
  client_.OnFailure([&](const membroker::FailureInfo&) { ++failures; });
  std::mutex mutex;
  Buffer spare;
  client_.OnPressure([&](const membroker::Pressure&) {
    const std::lock_guard lock(mutex);
    spare = {};
  });
  const Heap heap(client_);
  const membroker::Subscription subscription = client_.WatchFailures();
  for (const bool forgetting : {false, true}) {
    Refused(client_, 3_GiB);  // A record that stays unread across the restart.
    forgetting ? RestartForgetting() : daemon_.Restart();
    Actor other(daemon_, "capped");
    ASSERT_TRUE(Eventually([&] {
      other.Do("allocate", 2_GiB);
      const std::optional<membroker::Event> event = subscription.Next(20ms).event;
      return event && event->pid == other.pid();
    }));
    while (subscription.Next(100ms).event) continue;

    heap.Free(heap.Allocate(256_MiB, nullptr), nullptr);
    Buffer taken = client_.Allocate(256_MiB);
    std::unique_lock lock(mutex);
    spare = std::move(taken);
    lock.unlock();
    EXPECT_NO_THROW(Connect().Allocate(1_GiB, {.wait = kPatience}));
  }
  EXPECT_EQ(failures, 2);
  client_.OnPressure(nullptr);
}

TEST_F(RestartTest, AForgottenClientAttachesAfreshAndGoesOn) {
  Buffer old = client_.Allocate(64_MiB);
  std::memset(old.data(), 7, 4096);
  const Buffer lazy = client_.Allocate(2_MiB, {.lazy = true});
  const Heap heap(client_);
  void* old_block = heap.Allocate(128_MiB, nullptr);
  const uint64_t id = client_.info().id;
  RestartForgetting();

  EXPECT_NE(lazy.Resolve(), nullptr);
  EXPECT_NE(client_.info().id, id);
  EXPECT_EQ(Held(), 2_MiB);
  EXPECT_EQ(static_cast<const char*>(old.data())[4095], 7);
  EXPECT_NO_THROW(old.Free());
  // One free then names segments of both daemons.
  heap.Free(heap.Allocate(128_MiB, nullptr), nullptr);
  heap.Free(old_block, nullptr);
  heap.Trim();
  EXPECT_TRUE(Settles(2_MiB)) << Held();
}

TEST_F(RestartTest, AForgottenJobComesBackWithItsNameLimitsAndReservations) {
  client_.StartJob();  // So that the name is not the one that a new daemon would choose.
  const Client job = client_.StartJob({.max = 64_MiB});
  const Client member = Connect(job.domain());
  const membroker::Reservation reservation = member.Reserve(48_MiB);
  RestartForgetting();

  ASSERT_TRUE(Settles(48_MiB)) << Held();
  EXPECT_EQ(Held(job.domain()), 48_MiB);
  Thrown<membroker::OutOfMemory>([&] { reservation.Grow(32_MiB); });
  reservation.Shrink(40_MiB);
  reservation.Grow(32_MiB);
  EXPECT_EQ(Held(job.domain()), 40_MiB);
}

TEST_F(RestartTest, AMemberOfAJobThatNobodyMakesAgainGoesOnUnderItsDomain) {
  Client job = client_.StartJob();
  const Client member = Connect(job.domain());
  job = {};
  RestartForgetting();
  const Buffer buffer = member.Allocate(2_MiB);
  EXPECT_EQ(Held(), 2_MiB);
}

TEST_F(RestartTest, AReservationThatNoLongerFitsStillShrinksAndGrows) {
  const membroker::Reservation reservation = client_.Reserve(768_MiB);
  KillAndForget(daemon_);
  const std::string config =
      daemon_.folder().Write("smaller.toml", "[[domain]]\nname = 'capped'\nmax = '512MiB'\n");
  const Child smaller = daemon_.Spawn(
      {DaemonProgram(), "--backend=host", "--config", config, "--socket", daemon_.socket()});
  reservation.Grow(2_MiB, kPatience);
  EXPECT_EQ(reservation.size(), 770_MiB);
  reservation.Shrink(769_MiB);
  EXPECT_EQ(Held(), 1_MiB);
}

class CudaRestartTest : public RestartTest {
 protected:
  CudaRestartTest() : RestartTest(TestBackend::kCuda) {}

  // Restarts the daemon after its grant to `call`, and before that can be opened.
  void RestartWithin(const std::function<void()>& call, bool forgetting,
                     Backing backing = TestBacking()) {
    FakeCuda& machine = daemon_.fake_cuda();
    const char* step =
        backing == Backing::kVmm ? "cuMemExportToShareableHandle" : "cuIpcOpenMemHandle";
    const pid_t stalled = backing == Backing::kVmm ? daemon_.pid() : getpid();
    const uint64_t before = machine.Calls(stalled, step);
    machine.Stall(stalled, step);
    std::future<void> done = std::async(std::launch::async, call);
    EXPECT_TRUE(Eventually([&] { return machine.Calls(stalled, step) > before; }));
    forgetting ? RestartForgetting() : daemon_.Restart();
    machine.ClearFaults();
    EXPECT_NO_THROW(done.get());
  }
};

TEST_F(CudaRestartTest, AGrantThatDiedWithItsDaemonIsIssuedAnew) {
  for (const bool forgetting : {false, true}) {
    Buffer buffer;
    RestartWithin([&] { buffer = client_.Allocate(1_GiB); }, forgetting);
    EXPECT_EQ(Held(), 1_GiB);
    buffer = client_.Allocate(1_GiB, {.lazy = true});
    RestartWithin([&] { buffer.Resolve(); }, forgetting);
    EXPECT_EQ(Held(), 1_GiB);
    buffer = {};
    {
      const Heap heap(client_);
      RestartWithin([&] { heap.Allocate(1_GiB, nullptr); }, forgetting, TestHeapBacking());
      EXPECT_EQ(Held(), 1_GiB);
    }
    EXPECT_TRUE(Settles(0)) << Held();
  }
  const auto shared = membroker::SharedBuffer::Create(client_, "table");
  RestartWithin([&] { shared.Allocate(2_MiB); }, /*forgetting=*/false, TestHeapBacking());
  EXPECT_NO_THROW(shared.Seal());
}

TEST_F(CudaRestartTest, RequestsThatAreGivenUpBeforeTheirTurnNeverReachTheDriver) {
  FakeCuda& machine = daemon_.fake_cuda();
  const std::string create = TestBacking() == Backing::kVmm ? "cuMemCreate" : "cuMemAlloc";
  const uint64_t before = machine.Calls(daemon_.pid(), create);
  machine.Stall(daemon_.pid(), create);
  for (int i = 0; i < 3; ++i) {
    const Child holder = daemon_.SpawnCli({"hold", "--domain", "capped", "--size", "64M"});
    ASSERT_TRUE(Settles(64_MiB));
    holder.Signal(SIGKILL);
    ASSERT_TRUE(Settles(0));
  }
  machine.ClearFaults();
  client_.Allocate(2_MiB);
  // The one that was in the driver already, and this last one.
  EXPECT_EQ(machine.Calls(daemon_.pid(), create) - before, 2);
}

TEST_F(CudaRestartTest, AnOpenThatFailsInAnOutageLeavesNoUse) {
  if (TestHeapBacking() == Backing::kVmm) GTEST_SKIP() << "a descriptor outlives the daemon";
  const std::string file = daemon_.folder().Write("table", "text");
  daemon_.CliOutput({"buffer", "put", "table", file, "--domain", "capped"});
  FakeCuda& machine = daemon_.fake_cuda();
  const uint64_t before = machine.Calls(getpid(), "cuIpcOpenMemHandle");
  machine.Stall(getpid(), "cuIpcOpenMemHandle");
  std::future<void> opener =
      std::async(std::launch::async, [&] { membroker::SharedBuffer::Open(client_, "table"); });
  EXPECT_TRUE(Eventually([&] { return machine.Calls(getpid(), "cuIpcOpenMemHandle") > before; }));
  daemon_.Stop(SIGKILL);
  // By its end the library has noticed, and so never sends the repeat.
  Thrown([&] { client_.Reserve(1, {.wait = 100ms}); });
  machine.ClearFaults();
  EXPECT_EQ(Thrown([&] { opener.get(); }).code(), MEMBROKER_ERROR_NO_DAEMON);
  daemon_.Restart();
  EXPECT_TRUE(Settles(0)) << Held();
}

}  // namespace
}  // namespace mb::test
