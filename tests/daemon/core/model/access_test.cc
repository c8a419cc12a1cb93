#include "absl/strings/str_cat.h"
#include "daemon/core/requests/quotas.h"
#include "tests/daemon/core/shared_fixture.h"

namespace mb::core {
namespace {

class AccessTest : public SharedTest {
 protected:
  void StartWith(const PerUser& quota, Bytes context = {}) {
    Start({.devices = {{"GPU-0", GiB(64), GiB(64), context}, {"GPU-1", GiB(64), GiB(64), context}},
           .per_user = quota});
  }
  Peer BoundPeer(const std::string& domain, uint32_t uid = 0) {
    Peer peer = NewPeer(uid);
    peer.admin = false;
    peer.listener_domain = domain;
    return peer;
  }
  // The client's domain, or the error.
  std::string Try(const Peer& peer, const AttachRequest& request) {
    const absl::StatusOr<Attachment> attachment = broker().Attach(peer, request);
    return attachment.ok() ? attachment->domain : attachment.status().ToString();
  }
  std::string Try(uint32_t uid, const AttachRequest& request) { return Try(NewPeer(uid), request); }

  static JobSpec Guaranteed(Bytes min, bool bind_on_use = false) {
    return {.min = SizeSpec(min), .bind_on_use = bind_on_use};
  }
  static ::testing::AssertionResult Denied(const std::string& outcome, const std::string& part) {
    return Mentions(outcome, {"PERMISSION_DENIED", part});
  }
  static ::testing::AssertionResult IsJob(const std::string& outcome) {
    return outcome.find(' ') == std::string::npos ? Mentions(outcome, {"/job-"})
                                                  : ::testing::AssertionFailure() << outcome;
  }

  // These leave out the recount after each step, which would make filling a quota quadratic.
  std::string AskQuickly(Caller client, const ChargeRequest& request) {
    const CallId call = node().NextCall();
    broker().Charge(call, client, request);
    return State(call);
  }
  CallId OpenQuickly(Caller client, const OpenRequest& request) {
    const CallId call = node().NextCall();
    broker().OpenShared(call, client, request);
    return call;
  }
};

TEST_F(AccessTest, TheMostSpecificDomainThatListsAUserIsTheirDefault) {
  using Names = std::vector<std::string>;
  const auto landing = [&](uint32_t uid, const Names& groups) {
    Peer peer = NewPeer(uid);
    peer.groups = groups;
    return Try(peer, {});
  };
  Set("vision", {.groups = Names{"vision"}});
  EXPECT_EQ(landing(5, {"vision"}), "default") << "a list alone chooses nothing";
  Set("vision", {.as_default = true});
  EXPECT_EQ(landing(5, {"vision"}), "vision");
  EXPECT_EQ(landing(5, {"audio"}), "default");
  EXPECT_EQ(landing(0, {}), "default") << "an operator is admitted, but not listed";

  Set("audio", {.groups = Names{"audio"}, .as_default = true});
  EXPECT_EQ(landing(5, {"vision", "audio"}), "audio");
  Set("vision/interns", {.groups = Names{"interns"}, .as_default = true});
  EXPECT_EQ(landing(5, {"vision", "audio", "interns"}), "vision/interns");
  EXPECT_EQ(landing(5, {"interns"}), "default") << "the parent does not admit them";
  Set("zoo", {.users = Names{"5"}, .as_default = true});
  EXPECT_EQ(landing(5, {"vision", "audio", "interns"}), "zoo");
  EXPECT_EQ(Try(5, {.job = JobSpec{}}), "zoo/job-1");
  EXPECT_EQ(Try(5, {.job = JobSpec{}}), "zoo/job-2") << "a job is nobody's default";
  Set("zoo", {.as_default = false});
  EXPECT_EQ(landing(5, {}), "default");
}

TEST_F(AccessTest, AListedDefaultComesBeforeTheUsersOwnDomainButAfterAListener) {
  StartWith({.max = SizeSpec(GiB(4))});
  Set("vision", {.users = std::vector<std::string>{"5"}, .as_default = true});
  Set("pod", {});
  EXPECT_EQ(Try(5, {}), "vision");
  EXPECT_EQ(Try(5, {.domain = "users/user5"}), "users/user5");
  EXPECT_EQ(Try(6, {}), "users/user6");
  EXPECT_EQ(Try(BoundPeer("pod", 5), {}), "pod");
}

TEST_F(AccessTest, GuaranteesAddUpOverAllOfAUsersJobsOnEachDevice) {
  StartWith({.max_guarantee = SizeSpec(GiB(4))});
  Set("team", Limits(Bytes(), GiB(64)));
  const std::string outer = Try(5, {.job = Guaranteed(GiB(2)), .devices = {0}});
  const Caller unbound = Join({.domain = "team", .job = Guaranteed(GiB(2), true)}, 5);
  for (const bool bind_on_use : {false, true}) {
    EXPECT_TRUE(Denied(Try(5, {.job = Guaranteed(MiB(2), bind_on_use)}), "above the 4 GiB"));
  }
  EXPECT_TRUE(IsJob(Try(5, {.job = Guaranteed(GiB(2)), .devices = {1}})));
  EXPECT_TRUE(IsJob(Try(6, {.job = Guaranteed(GiB(4))})));

  // A nested job may share out its parent's guarantee, but not add to it.
  EXPECT_TRUE(IsJob(Try(5, {.domain = outer, .job = Guaranteed(GiB(2), true)})));
  EXPECT_TRUE(Denied(Try(5, {.domain = outer, .job = Guaranteed(MiB(2))}), "above the 4 GiB"));
  Die(unbound);
  EXPECT_TRUE(IsJob(Try(5, {.domain = outer, .job = Guaranteed(GiB(2))})));
}

TEST_F(AccessTest, ManyTinyGuaranteesCannotKeepADeviceForTheirContexts) {
  StartWith({.max = SizeSpec(GiB(5))}, MiB(640));
  for (int job = 0; job < 8; ++job) EXPECT_TRUE(IsJob(Try(5, {.job = Guaranteed(MiB(2))})));
  EXPECT_TRUE(Denied(Try(5, {.job = Guaranteed(MiB(2))}), "covers 8 jobs"));
  EXPECT_EQ(Bytes(Device().capacity_bytes()), GiB(59));
  EXPECT_TRUE(IsJob(Try(5, {.job = JobSpec{}})));
}

TEST_F(AccessTest, APeakNeitherRaisesAUsersCapNorGuaranteesAnything) {
  StartWith({.max = SizeSpec(GiB(2)), .max_guarantee = SizeSpec()});
  for (const bool bind_on_use : {false, true}) {
    const JobSpec job{.peak = SizeSpec(GiB(3)), .bind_on_use = bind_on_use};
    EXPECT_TRUE(Mentions(Try(5, {.job = job}), {"above the max of 'users/user5'"}));
  }
  EXPECT_TRUE(Mentions(Try(5, {.peak = SizeSpec(GiB(3))}), {"above the max of 'users/user5'"}));
  Join({.job = JobSpec{.peak = SizeSpec(GiB(2))}}, 5);
  EXPECT_EQ(Bytes(Domain("users/user5").claim_bytes()), Bytes());
}

TEST_F(AccessTest, KeptBuffersStayInTheirMakersQuota) {
  StartWith({.max = SizeSpec(GiB(2))});
  const Caller job = Join({.job = JobSpec{}}, 5);
  Make(job, "kept", GiB(2), /*keep=*/true);
  Die(job);
  EXPECT_EQ(State(Ask(Join({.job = JobSpec{}}, 5), MiB(2))), "no_room");
  EXPECT_EQ(Outcome(Open(Join("", 6), {.name = "kept", .owner = 5})), "NOT_FOUND");
}

TEST_F(AccessTest, WithQuotasOnlyDomainsThatWereMeantForUseAreOpen) {
  StartWith({.max = SizeSpec(GiB(2))});
  Set("team/capped", Limits(Bytes(), GiB(8)));
  Set("users/user6/inner", {});
  Set("users/user7", Limits(Bytes(), GiB(8)));
  for (const char* name : {"default", "users", "team", "users/user6", "users/user6/inner"}) {
    EXPECT_TRUE(Denied(Try(5, {.domain = name}), "user5")) << name;
  }
  EXPECT_EQ(Try(5, {.domain = "team/capped"}), "team/capped");
  EXPECT_EQ(Try(6, {.domain = "users/user6/inner"}), "users/user6/inner");
  EXPECT_EQ(Bytes(Domain("users/user6").max_bytes()), GiB(2));
  EXPECT_EQ(Bytes(Domain("users/user7").max_bytes()), GiB(8));

  MakePublic(Join("default"), "public", MiB(2));
  EXPECT_EQ(Outcome(Open(Join("", 5), {.name = "public", .owner = 0})), "opened");
  Set("default", {.users = std::vector<std::string>{"5"}});
  EXPECT_EQ(Try(5, {.domain = "default"}), "default");
}

TEST_F(AccessTest, AListenerSharesOutOnlyWhatItsDomainHas) {
  Set("pod", {.min = SizeSpec(GiB(2)), .priority = 1, .users = std::vector<std::string>{"none"}});
  Set("pod/closed", {.users = std::vector<std::string>{"user5"}});
  EXPECT_TRUE(Denied(Try(BoundPeer("pod"), {.domain = "pod/closed"}), "'pod/closed'"));
  for (const uint32_t uid : {0, 5}) {
    EXPECT_TRUE(IsJob(Try(BoundPeer("pod", uid), {.job = Guaranteed(GiB(1), true)})));
  }
  EXPECT_TRUE(Denied(Try(BoundPeer("pod", 6), {.job = Guaranteed(MiB(2))}), "the 2 GiB that it"));
  EXPECT_TRUE(Denied(Try(BoundPeer("pod"), {.job = JobSpec{.priority = 2}}), "above the 1"));
  EXPECT_EQ(Bytes(Domain("pod").claim_bytes()), GiB(2));
}

TEST_F(AccessTest, TheLongestNameFitsBehindAListenersPrefix) {
  Set("pod", {});
  const Peer peer = BoundPeer("pod");
  const Caller client{peer.process, broker().Attach(peer, {})->client};
  const std::string name(kMaxBufferName, 'x');
  Make(client, name, MiB(2));
  EXPECT_EQ(Outcome(Open(client, {.name = name + "x"})), "INVALID_ARGUMENT");
  EXPECT_EQ(Remove("pod::" + name), absl::OkStatus());
}

TEST_F(AccessTest, AUserAtTheLimitOfClientsLocksNobodyOut) {
  const Peer first = NewPeer(5);
  const AttachRequest repeated{.id = RequestId{7}};
  ASSERT_EQ(Try(first, repeated), "default");
  const Peer rest = NewPeer(5);
  for (uint64_t count = 1; count < Quotas::kLimits[Quotas::kClients].each; ++count) {
    ASSERT_EQ(Try(rest, {}), "default");
  }
  EXPECT_TRUE(Mentions(Try(5, {}), {"OUT_OF_RANGE", "user 5 may have 4096 clients"}));
  EXPECT_EQ(Try(first, repeated), "default");
  for (const Peer& other : {NewPeer(6), NewPeer(0), BoundPeer("default", 5)}) {
    EXPECT_EQ(Try(other, {}), "default");
  }
  broker().OnDeath(first.process);
  EXPECT_EQ(Try(5, {}), "default");
}

TEST_F(AccessTest, WaitsForMemoryAndForNamesCountTogetherOverAUsersClients) {
  Take(Join("default"), GiB(8));
  const Caller last = Join("default", 5);
  for (const Caller client : {Join("default", 5), Join("default", 5)}) {
    for (size_t count = 0; count < kMaxWaitersPerClient; ++count) {
      ASSERT_EQ(State(OpenQuickly(client, {.name = "x", .wait = kLong})), "waiting");
    }
  }
  EXPECT_TRUE(Mentions(Error(Ask(last, MiB(2), kLong)).ToString(), {"2048 waiting requests"}));
  EXPECT_EQ(State(Open(last, {.name = "x", .wait = kLong})), "OUT_OF_RANGE");
  EXPECT_EQ(State(Ask(Join("default", 6), MiB(2), kLong)), "waiting");
  EXPECT_EQ(Outcome(Race(Join("default"), "x")), "claimed");
}

TEST_F(AccessTest, RequestsThatDoNotWaitMakeNoRoomForMoreWaiters) {
  Take(Join("default"), GiB(7));
  const auto reserve = [&](Caller client, Bytes size) {
    const CallId call = node().NextCall();
    broker().Charge(call, client, {.kind = ChargeKind::kReservation, .size = size, .wait = kLong});
    return State(call);
  };
  const Caller running = Join("default", 5);
  for (const Caller client : {Join("default", 5), Join("default", 5)}) {
    for (size_t count = 0; count < kMaxWaitersPerClient; ++count) {
      ASSERT_EQ(reserve(running, Bytes(1)), "granted");
      ASSERT_EQ(reserve(client, GiB(2)), "waiting");
    }
  }
  EXPECT_EQ(reserve(running, GiB(2)), "OUT_OF_RANGE");
}

TEST_F(AccessTest, AtTheLimitOfWaitersWhatFitsIsStillGranted) {
  const Caller running = Join("default", 5);
  for (const Caller client : {Join("default", 5), Join("default", 5)}) {
    for (size_t count = 0; count < kMaxWaitersPerClient; ++count) {
      ASSERT_EQ(State(OpenQuickly(client, {.name = "x", .wait = kLong})), "waiting");
    }
  }
  EXPECT_EQ(State(Ask(running, GiB(3))), "granted");
  EXPECT_EQ(State(Ask(running, GiB(3), kLong)), "granted");
  EXPECT_EQ(State(Ask(running, GiB(3))), "no_room");
  EXPECT_EQ(State(Ask(running, GiB(3), kLong)), "OUT_OF_RANGE");
}

TEST_F(AccessTest, AContainersUidIsNotTheNodesUserOfThatNumber) {
  StartWith({.max_guarantee = SizeSpec(GiB(1))});
  Set("pod", Limits(GiB(4), GiB(8)));
  const Peer inside = BoundPeer("pod", 5);
  const Caller job{inside.process, broker().Attach(inside, {.job = Guaranteed(GiB(2))})->client};
  EXPECT_TRUE(IsJob(Try(5, {.job = Guaranteed(GiB(1))})));

  Make(job, "own", MiB(2));
  MakePublic(Join("pod", 5), "given", MiB(2));
  EXPECT_TRUE(absl::IsNotFound(Remove("pod::own", 5)));
  EXPECT_TRUE(absl::IsPermissionDenied(broker().RemoveShared(inside, {"given", 5})));
  EXPECT_EQ(broker().RemoveShared(inside, {"own"}), absl::OkStatus());
  EXPECT_EQ(Remove("given", 5), absl::OkStatus());
}

TEST_F(AccessTest, AJobAdmitsItsUserWhileTheirNameCannotBeLookedUp) {
  Peer named = NewPeer(5);
  named.user = "ann";
  const std::string job = Try(named, {.job = JobSpec{}});
  Peer nameless = NewPeer(5);
  nameless.user = "5";
  EXPECT_EQ(Try(nameless, {.domain = job}), job);
  EXPECT_TRUE(Denied(Try(6, {.domain = job}), "may not join"));
}

TEST_F(AccessTest, AContainerThatWaitsForANameGetsWhatTheNodeThenPublishesInItsDomain) {
  for (const std::string name : {"pod/inner", "other"}) Set(name, {});
  const auto wait_in = [&](const std::string& domain) {
    const Peer peer = BoundPeer(domain);
    return Open({peer.process, broker().Attach(peer, {})->client},
                {.name = "w", .wait = kLong, .owner = 0});
  };
  const std::array waits = {wait_in("pod"), wait_in("pod/inner"), wait_in("other"),
                            Open(Join("default"), {.name = "pod::w", .wait = kLong})};
  MakePublic(Join("pod/inner"), "w", MiB(2));
  EXPECT_EQ(Outcome(waits[0]), "opened");
  EXPECT_EQ(Outcome(waits[1]), "opened");
  EXPECT_EQ(Outcome(waits[2]), "waiting");
  EXPECT_EQ(Outcome(waits[3]), "waiting");
}

TEST_F(AccessTest, UsersTogetherLeaveSomeSharedBuffersToOperators) {
  const OpenRequest one_more{.name = "more", .mode = SharedMode::kCreate};
  for (const uint32_t uid : {5, 6, 7}) {
    const Caller client = Join("default", uid);
    for (uint64_t count = 0; count < Quotas::kLimits[Quotas::kBuffers].each; ++count) {
      const std::string name = absl::StrCat(uid, "-", count);
      ASSERT_EQ(Outcome(OpenQuickly(client, {.name = name, .mode = SharedMode::kCreate})),
                "claimed");
    }
    EXPECT_TRUE(Mentions(Error(OpenQuickly(client, one_more)).ToString(), {"4096 shared buffers"}));
  }
  EXPECT_TRUE(Mentions(Error(OpenQuickly(Join("default", 8), one_more)).ToString(),
                       {"all users together may have 12288"}));
  EXPECT_EQ(Outcome(OpenQuickly(Join("default"), one_more)), "claimed");
}

TEST_F(AccessTest, AUsersMetadataIsLimited) {
  const auto seal = [&](Caller client, const std::string& name) {
    return Seal(client, {.use = Claim(client, name),
                         .metadata = {.user_data = std::string(MiB(2).count(), 'x')}});
  };
  const Caller client = Join("default", 5);
  for (int count = 0; count < 32; ++count) ASSERT_TRUE(seal(client, std::to_string(count)).ok());
  EXPECT_TRUE(absl::IsOutOfRange(seal(client, "more")));
  EXPECT_EQ(seal(Join("default", 6), "other"), absl::OkStatus());
}

TEST_F(AccessTest, LazySegmentsCountOverAUsersClients) {
  const ChargeRequest lazy{
      .kind = ChargeKind::kLazySegment, .size = MiB(2), .count = kMaxSegmentsPerRequest};
  const std::array clients = {Join("default", 5), Join("default", 5), Join("default", 6)};
  for (uint64_t request = 0; request < Quotas::kLimits[Quotas::kEntries].each / lazy.count;
       ++request) {
    ASSERT_EQ(AskQuickly(clients[request % 2], lazy), "granted");
  }
  EXPECT_EQ(AskQuickly(clients[0], lazy), "OUT_OF_RANGE");
  EXPECT_TRUE(absl::IsOutOfRange(broker().BeginHold(clients[1], {}, 0).status()));
  EXPECT_EQ(AskQuickly(clients[2], lazy), "granted");
}

}  // namespace
}  // namespace mb::core
