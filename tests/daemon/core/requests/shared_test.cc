// The life of a shared buffer: names, races, charges, rights and retries.

#include "tests/daemon/core/shared_fixture.h"

namespace mb::core {
namespace {

using std::chrono::seconds;

TEST_F(SharedTest, ABufferStaysChargedToItsCreatorsDomainUntilItsLastUserLetsGo) {
  Set("a", {});
  Set("b", {});
  const Caller creator = Join("a");
  const Caller reader = Join("b");
  const SharedUseId made = Make(creator, "weights", MiB(63));
  const SharedUseId first = Hold(reader, "weights");
  Hold(reader, "weights");

  Close(creator, made);
  Die(creator);
  Close(reader, first);
  broker().OnConnection(reader.process, false);
  EXPECT_EQ(broker().Detach(reader), absl::OkStatus());
  Advance(kLong);
  EXPECT_EQ(Bytes(Domain("a").held_bytes()), MiB(64));
  EXPECT_EQ(Bytes(Domain("a").shared_bytes()), MiB(64));
  EXPECT_EQ(Bytes(Domain("b").held_bytes()), Bytes());

  Die(reader);
  EXPECT_EQ(Bytes(Device().held_bytes()), Bytes());
  EXPECT_EQ(node().devices[0].backed, Bytes()) << "others have seen it, so no pool may have it";
  EXPECT_EQ(Outcome(Open(Join("a"), {.name = "weights"})), "NOT_FOUND");
}

TEST_F(SharedTest, RemovingAnOpenBufferFreesItsNameAtOnceAndItsMemoryWithItsLastUse) {
  Put("default", "x", MiB(10));
  const Caller reader = Join("default");
  const SharedUseId old = Hold(reader, "x");
  EXPECT_EQ(Remove("x"), absl::OkStatus());
  EXPECT_TRUE(absl::IsNotFound(Remove("x")));
  Put("default", "x", MiB(20));
  EXPECT_EQ(Bytes(Device().held_bytes()), MiB(30));
  EXPECT_EQ(List().at(0).state, SharedState::kRemoved);

  Close(reader, old);
  EXPECT_EQ(Bytes(Device().held_bytes()), MiB(20));
  EXPECT_EQ(Result(Open(reader, {.name = "x"})).sealed->size, MiB(20));
}

TEST_F(SharedTest, OneRacerFillsAndEachFailureHandsOverToExactlyOneMore) {
  const CallId watcher = Open(Join("default"), {.name = "x", .wait = kLong});
  std::vector<Caller> racers;
  std::vector<CallId> calls;
  calls.reserve(16);
  for (int i = 0; i < 16; ++i) calls.push_back(Race(racers.emplace_back(Join("default")), "x"));
  const auto expect_filler = [&](size_t filler) {
    EXPECT_EQ(Outcome(calls[filler]), "claimed");
    for (size_t i = filler + 1; i < calls.size(); ++i) EXPECT_EQ(Outcome(calls[i]), "waiting");
    EXPECT_EQ(Outcome(watcher), "waiting");
  };
  expect_filler(0);
  Fresh(racers[0], GiB(6));
  Die(racers[0]);
  expect_filler(1);
  Close(racers[1], Result(calls[1]).use);
  expect_filler(2);
  EXPECT_EQ(broker().Detach(racers[2]), absl::OkStatus());
  expect_filler(3);
  EXPECT_EQ(Remove("x"), absl::OkStatus());
  expect_filler(4);
  EXPECT_TRUE(Mentions(Seal(racers[3], {.use = Result(calls[3]).use}).message(), {"was removed"}));

  Fill(racers[4], Result(calls[4]).use, GiB(6));
  for (size_t i = 5; i < calls.size(); ++i) EXPECT_EQ(Outcome(calls[i]), "opened");
  EXPECT_EQ(Outcome(watcher), "opened");
  EXPECT_EQ(List().at(0).users.size(), 13);
  EXPECT_EQ(Bytes(Device().held_bytes()), GiB(6));
}

TEST_F(SharedTest, WaitsEndAtTheirDeadlineOrWhenCancelledAndAreExplained) {
  const Caller filler = Join("default");
  const Caller other = Join("default");
  const SharedUseId claim = Claim(filler, "x");
  EXPECT_EQ(Outcome(Open(other, {.name = "x"})), "ABORTED");
  EXPECT_EQ(Outcome(Open(other, {.name = "x", .mode = SharedMode::kCreate})), "ALREADY_EXISTS");
  const CallId timed = Race(other, "x", seconds(5));
  const CallId cancelled = Race(other, "x");
  const CallId absent = Open(other, {.name = "y", .wait = seconds(5)});

  Advance(seconds(4));
  EXPECT_EQ(List().at(0).waiters, 2);
  EXPECT_TRUE(Mentions(*broker().DescribeWait(other), {"'x'", "pid 101", "filling"}));
  EXPECT_TRUE(Mentions(broker().Explain({}, std::nullopt)->lines.at(0), {"pid 102", "4 s", "'x'"}));
  broker().Cancel(cancelled);
  Advance(seconds(1));
  EXPECT_TRUE(Mentions(Error(timed).ToString(), {"ABORTED", "pid 101", "'x'", "5 s"}));
  EXPECT_EQ(Outcome(cancelled), "CANCELLED");
  EXPECT_EQ(Outcome(absent), "NOT_FOUND");

  Close(filler, claim);
  EXPECT_EQ(Names(), "");
  const CallId at_shutdown = Open(other, {.name = "y", .wait = kLong});
  broker().Shutdown();
  EXPECT_EQ(Outcome(at_shutdown), "UNAVAILABLE");
}

TEST_F(SharedTest, AJobPaysForItsBufferUntilItEndsAndItsParentFromThen) {
  Set("serving", Limits(Bytes(), GiB(3)));
  const AttachRequest in_job{.domain = "serving", .job = JobSpec{.max = SizeSpec(GiB(2))}};
  const Caller first = Join(in_job, 1);
  EXPECT_EQ(State(Ask(first, {.size = GiB(3), .to_share = true})), "never_fits");
  Make(first, "weights", GiB(2), /*keep=*/true);
  EXPECT_EQ(State(Ask(first, MiB(2))), "no_room");
  EXPECT_EQ(List().at(0).domain, "serving/job-1");

  const Caller sibling = Join(in_job, 1);
  Hold(sibling, "weights");
  Die(first);
  EXPECT_EQ(List().at(0).domain, "serving");
  EXPECT_EQ(Device().domains_size(), 3) << "default, serving and the sibling";
  EXPECT_EQ(State(Ask(sibling, GiB(2))), "no_room");
  Take(sibling, GiB(1));

  Die(sibling);
  EXPECT_EQ(Outcome(Race(Join(in_job, 1), "weights")), "opened");
  EXPECT_EQ(Bytes(Domain("serving").held_bytes()), GiB(2));
}

TEST_F(SharedTest, ADomainCannotBeRemovedWhileABufferIsChargedToIt) {
  Set("a", {});
  Put("a", "x", MiB(2));
  const Caller reader = Join("default");
  Hold(reader, "x");
  EXPECT_TRUE(Mentions(broker().RemoveDomain("a").message(), {"'x'", "membroker buffer rm"}));
  EXPECT_EQ(Remove("x"), absl::OkStatus());
  EXPECT_FALSE(broker().RemoveDomain("a").ok());
  Die(reader);
  EXPECT_EQ(broker().RemoveDomain("a"), absl::OkStatus());
}

TEST_F(SharedTest, OnlyFreshMemoryThatFitsItsMetadataIsPublished) {
  const Caller client = Join("default");
  Free(client, Take(client, MiB(4)));
  const ChargeId fresh = Fresh(client, MiB(4));
  const ChargeId pooled = Take(client, MiB(4));
  const ChargeId foreign = Fresh(Join("default"), MiB(4));
  const SharedUseId claim = Claim(client, "x");
  const auto error = [&](ChargeId segment, Bytes size, const SharedMetadata& metadata = {}) {
    return Seal(client, {claim, segment, 0, size, metadata}).ToString();
  };
  EXPECT_TRUE(Mentions(error(pooled, MiB(4)), {"INVALID_ARGUMENT", "to_share"}));
  EXPECT_TRUE(Mentions(error(foreign, MiB(4)), {"NOT_FOUND"}));
  EXPECT_TRUE(Mentions(error(fresh, MiB(5)), {"does not fit"}));
  EXPECT_TRUE(Mentions(error(fresh, Bytes()), {"both or neither"}));
  EXPECT_TRUE(Mentions(error(fresh, Bytes(7), {{{"w", "int64", Bytes(), {1}}}}), {"'w'", "fit"}));
  EXPECT_EQ(State(Ask(client, {.size = MiB(2), .count = 2, .to_share = true})), "INVALID_ARGUMENT");
  EXPECT_EQ(Outcome(Open(client, {.name = ""})), "INVALID_ARGUMENT");
  EXPECT_EQ(Outcome(Open(client, {.name = "x", .mode = SharedMode{9}})), "INVALID_ARGUMENT");
  EXPECT_EQ(error(fresh, MiB(4)), "OK");
  EXPECT_TRUE(Mentions(error(fresh, MiB(3)), {"FAILED_PRECONDITION", "sealed"}));
}

TEST_F(SharedTest, EveryStepMayBeRetriedAndAnOpenUndone) {
  const Peer peer = NewPeer();
  const Caller filler{peer.process, broker().Attach(peer, {})->client};
  const Caller reader = Join("default");
  const OpenRequest race{RequestId{1}, "x", SharedMode::kGetOrCreate, kLong};
  const SharedUseId claim = Result(Open(filler, race)).use;
  EXPECT_EQ(Result(Open(filler, race)).use, claim);
  const CallId lost = Open(reader, race);
  const CallId retry = Open(reader, race);
  EXPECT_EQ(Outcome(lost), "CANCELLED");

  const SealRequest seal{claim, Fresh(filler, MiB(2)), 0, MiB(2), {}, true};
  for (int i = 0; i < 2; ++i) EXPECT_EQ(Seal(filler, seal), absl::OkStatus());
  const Opened again = Result(Open(reader, race));
  EXPECT_EQ(again.use, Result(retry).use);
  EXPECT_TRUE(again.repeated);
  EXPECT_FALSE(Result(retry).repeated);
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(broker().CloseShared(filler, {RequestId{2}, claim}), absl::OkStatus());
    EXPECT_EQ(broker().CloseShared(reader, {.undo = race.id}), absl::OkStatus());
  }
  EXPECT_TRUE(List().at(0).users.empty());
  EXPECT_EQ(broker().CloseShared(reader, {.undo = RequestId{7}}), absl::OkStatus());
  EXPECT_EQ(Outcome(Open(reader, {RequestId{7}, "x"})), "FAILED_PRECONDITION");

  EXPECT_EQ(broker().RemoveShared(peer, {"x", {}, filler.client, RequestId{3}}), absl::OkStatus());
  Put("default", "x", MiB(2));
  EXPECT_EQ(broker().RemoveShared(peer, {"x", {}, filler.client, RequestId{3}}), absl::OkStatus());
  EXPECT_EQ(Names(), "x") << "a repeated removal must not hit the name's next buffer";
}

TEST_F(SharedTest, TheNumberOfBuffersAndTheirMetadataAreLimited) {
  const Caller client = Join("default");
  const auto claim = [&](size_t number) {
    const CallId call = node().NextCall();
    broker().OpenShared(call, client,
                        {.name = std::to_string(number), .mode = SharedMode::kCreate});
    return call;
  };
  std::vector<SharedUseId> claims;
  while (claims.size() < kMaxSharedBuffers) claims.push_back(Result(claim(claims.size())).use);
  EXPECT_TRUE(Mentions(Error(claim(claims.size())).ToString(), {"OUT_OF_RANGE", "16384"}));

  SealRequest seal{.metadata = {.user_data = std::string(MiB(2).count(), 'x')}};
  size_t sealed = 0;
  for (seal.use = claims[0]; broker().SealShared(client, seal).ok();) seal.use = claims[++sealed];
  EXPECT_EQ(MiB(2) * sealed, kMaxMetadataInAll);
  Close(client, claims[0]);
  EXPECT_EQ(Seal(client, seal), absl::OkStatus());
  EXPECT_EQ(Outcome(claim(claims.size())), "claimed");
}

TEST_F(SharedTest, TheActivityRingTellsABuffersWholeLife) {
  const Caller client = Join("default");
  const SharedUseId made = Make(client, "x", MiB(2), /*keep=*/true);
  const ChargeId id = List().at(0).sealed->id;
  Close(client, Hold(client, "x"));
  EXPECT_EQ(Remove("x"), absl::OkStatus());
  Close(client, made);
  std::string kinds;
  for (const Event& event : node().activity) {
    kinds += Name(event.kind) + " ";
    EXPECT_EQ(event.charge, id);
    EXPECT_EQ(event.bytes, MiB(2));
  }
  EXPECT_EQ(kinds, "grant buffer_seal buffer_open buffer_close buffer_removal buffer_close free ");
}

}  // namespace
}  // namespace mb::core
