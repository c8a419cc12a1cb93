// Whose memory it is, and for how long.

#include <sys/socket.h>

#include "absl/strings/str_cat.h"
#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"
#include "tests/integration/expect.h"
#include "tests/integration/raw_client.h"

namespace mb::test {
namespace {

using absl::StatusCode;
using absl::StrCat;

class Ownership : public testing::Test {
 protected:
  bool UsageFallsTo(Bytes size) {
    return Eventually([&] { return observer_.Held() == size; });
  }

  TestDaemon daemon_{{.devices = {GiB(1)},
                      .config = "[daemon]\nstall_time = '50ms'\n"
                                "[[domain]]\nname = 'a'\n[[domain]]\nname = 'b'\n"}};
  RawClient observer_{daemon_};
};

TEST_F(Ownership, AClientKilledBeforeItMapsItsGrantLeavesNothing) {
  for (int round = 0; round < 50; ++round) {
    RawClient client(daemon_, "a");
    // Every other one dies with its request still on the way.
    if (round % 2 == 0) {
      client.Hold(GiB(1));
    } else {
      client.StartAllocate(GiB(1));
    }
    client.process().Signal(SIGKILL);
    // Until its request arrives, a client that lives is not listed either.
    ASSERT_EQ(client.process().Wait(), 128 + SIGKILL);
    ASSERT_TRUE(Eventually([&] { return observer_.Device().clients().empty(); })) << round;
    ASSERT_EQ(observer_.Held(), Bytes()) << round;
  }
}

TEST_F(Ownership, AStoppedClientKeepsItsMemoryAndDelaysNobody) {
  RawClient sleeper(daemon_, "a");
  const uint64_t data = sleeper.HoldMapped(MiB(2), 's');
  sleeper.Hold(MiB(510));
  ASSERT_TRUE(sleeper.NextBytes(sleeper.Start("Listen")).ok());
  ASSERT_TRUE(sleeper.Try("Offer", "idle: true callback: true").ok());
  sleeper.process().Signal(SIGSTOP);

  // This wait outlasts the asks, the reclaim, the deadlock check and the stall time.
  RawClient other(daemon_, "b");
  EXPECT_EQ(other.Allocate(GiB(1), "attempt { wait_ms: 1500 }").refusal().failure().reason(),
            v1::FAILURE_REASON_NO_ROOM);
  EXPECT_EQ(other.Do("contents", other.HoldMapped(MiB(2), 'o')), "o");
  EXPECT_EQ(Bytes(observer_.Domain("a").held_bytes()), MiB(512));

  sleeper.process().Signal(SIGCONT);
  EXPECT_EQ(sleeper.Do("contents", data), "s");
  EXPECT_TRUE(sleeper.Free(data).ok());
}

TEST_F(Ownership, NobodyFreesOrMapsAnothersSegmentOrFreesOneTwice) {
  RawClient owner(daemon_, "a");
  RawClient other(daemon_, "a");
  const uint64_t owned = owner.Hold(MiB(8));
  const uint64_t own = other.Hold(MiB(2));

  EXPECT_TRUE(FailsWith(other.Free(owned), StatusCode::kNotFound, {StrCat(owned)}));
  EXPECT_TRUE(FailsWith(other.Free(owned, StrCat("ids: ", own)), StatusCode::kNotFound));
  EXPECT_TRUE(
      FailsWith(other.Free(owned, StrCat("client_id: ", owner.id())), StatusCode::kNotFound));
  EXPECT_EQ(other.Do("map", owned), "denied");
  for (const char* method : {"Detach", "Listen", "Offer", "Report", "WatchFailures", "GetUsage"}) {
    EXPECT_TRUE(
        FailsWith(other.Try(method, StrCat("client_id: ", owner.id())), StatusCode::kNotFound))
        << method;
  }
  EXPECT_EQ(observer_.Held(), MiB(10));

  EXPECT_TRUE(other.Free(own).ok());
  EXPECT_TRUE(FailsWith(other.Free(own), StatusCode::kNotFound));
  EXPECT_EQ(other.Do("map", own), "denied");
  EXPECT_EQ(observer_.Held(), MiB(8));
}

TEST_F(Ownership, IdsThatEndedBeforeARestartNameNothing) {
  RawClient client(daemon_, "a");
  const uint64_t old_client = client.id();
  const uint64_t old_segment = client.Hold(MiB(2));
  ASSERT_TRUE(client.Free(old_segment).ok());
  ASSERT_TRUE(client.Try("Detach").ok());
  daemon_.Restart();
  client.Do("disconnect");

  client.Attach("domain: 'a'");
  EXPECT_GT(client.id(), old_segment);
  client.Hold(MiB(2));
  EXPECT_TRUE(FailsWith(client.Free(old_segment), StatusCode::kNotFound));
  EXPECT_TRUE(FailsWith(client.Try("Detach", StrCat("client_id: ", old_client)),
                        StatusCode::kNotFound, {"has ended"}));
  EXPECT_EQ(client.Held(), MiB(2));
}

TEST_F(Ownership, AnotherDomainReadsOnlyZeros) {
  RawClient first(daemon_, "a");
  first.HoldMapped(MiB(8), 'x');
  first.process().CloseInput();
  ASSERT_TRUE(UsageFallsTo(Bytes()));

  RawClient stranger(daemon_, "b");
  EXPECT_EQ(stranger.Do("contents", stranger.HoldMapped(MiB(8))), "zeros");
  // The memory was there to be leaked: its own domain and user get it back from the pool.
  RawClient heir(daemon_, "a");
  EXPECT_EQ(heir.Do("contents", heir.HoldMapped(MiB(8))), "x");
}

TEST_F(Ownership, AnotherUserOfTheSameDomainReadsOnlyZeros) {
  MB_SKIP_UNLESS_ROOT();
  RawClient ann(daemon_, "a", kAnn);
  ASSERT_TRUE(ann.Free(ann.HoldMapped(MiB(8), 'x'), "unmapped: true").ok());
  ASSERT_EQ(Bytes(observer_.Device().cached_bytes()), MiB(8));

  RawClient bob(daemon_, "a", kBob);
  EXPECT_EQ(bob.Do("contents", bob.HoldMapped(MiB(8))), "zeros");
}

TEST_F(Ownership, AClientThatFreesWithoutUnmappingCannotWriteIntoNewMemory) {
  RawClient careless(daemon_, "a");
  const uint64_t stale = careless.HoldMapped(MiB(8), 'x');
  ASSERT_TRUE(careless.Free(stale).ok());

  RawClient next(daemon_, "a");
  const uint64_t fresh = next.HoldMapped(MiB(8));
  careless.Do("fill", stale, "y");
  EXPECT_EQ(next.Do("contents", fresh), "zeros");
}

TEST_F(Ownership, AProcessWithoutAConnectionIsDetachedAndKeepsItsMemory) {
  RawClient client(daemon_, "a");
  client.Hold(MiB(8));
  const auto detached = [&] { return observer_.Device().clients().at(0).detached(); };
  EXPECT_FALSE(detached());

  client.Do("disconnect");
  EXPECT_TRUE(Eventually(detached));
  EXPECT_EQ(observer_.Held(), MiB(8));
  EXPECT_EQ(Bytes(client.Get<v1::GetUsageResponse>("GetUsage").held_bytes()), MiB(8));
  EXPECT_FALSE(detached());

  ASSERT_TRUE(client.Try("Detach").ok());
  EXPECT_TRUE(detached());
  EXPECT_EQ(observer_.Held(), MiB(8));
  client.process().Signal(SIGKILL);
  EXPECT_TRUE(UsageFallsTo(Bytes()));
}

TEST_F(Ownership, TheChargesOfAProgramEndWhenItsSuccessorByExecAttaches) {
  RawClient client(daemon_);
  client.Attach("image_id: 1");
  const uint64_t before = client.Hold(MiB(8));
  client.Attach("image_id: 1");
  client.Do("exec");
  ASSERT_TRUE(Eventually([&] { return observer_.Device().clients().at(0).detached(); }));
  EXPECT_EQ(observer_.Held(), MiB(8));

  client.Attach("image_id: 2");
  EXPECT_EQ(observer_.Held(), Bytes());
  EXPECT_EQ(observer_.Device().clients_size(), 1);
  EXPECT_EQ(client.Do("map", before), "denied");
}

TEST_F(Ownership, APeerThatMisusesTheDescriptorSocketDelaysNobody) {
  RawClient flooder(daemon_, "a");
  const uint64_t sent = std::stoull(flooder.Do("flood", 1'000'000));
  ASSERT_LT(sent, 1'000'000U);
  const UniqueFd garbled = *ConnectUnix(DescriptorSocketPath(daemon_.socket()), SOCK_SEQPACKET);
  ASSERT_EQ(write(garbled.get(), "abc", 3), 3);
  const UniqueFd not_grpc = *ConnectUnix(daemon_.socket(), SOCK_STREAM);
  ASSERT_EQ(write(not_grpc.get(), "GET / HTTP/1.1\r\n\r\n", 18), 18);

  RawClient client(daemon_, "b");
  EXPECT_EQ(client.Do("contents", client.HoldMapped(MiB(2), 'c')), "c");
  EXPECT_TRUE(FailsWith(ReceiveTicket(garbled.get()).status(), StatusCode::kUnavailable));
  EXPECT_EQ(flooder.Do("drain", sent), "ok");
}

}  // namespace
}  // namespace mb::test
