// The one-line explanations: whom they name, and what they advise.

#include "common/base/unmovable.h"
#include "tests/daemon/core/spill_fixture.h"

namespace mb::core {
namespace {

using namespace std::chrono_literals;

class OneLineTest : public SpillTest {
 protected:
  static AttachRequest Named(const std::string& name, JobSpec job = {}) {
    job.name = name;
    return {.job = job};
  }
  // Makes the job as `membroker run` does. Join() makes it as the library does.
  Caller RunJob(const AttachRequest& request, uint32_t uid = 0) {
    Peer peer = NewPeer(uid);
    peer.command = "/usr/bin/membroker run -- python train.py";
    return {peer.process, broker().Attach(peer, request)->client};
  }
  std::string RecordedCause() {
    const auto is_wait = [](const Event& event) { return event.kind == EventKind::kWait; };
    const auto wait = std::find_if(node().activity.rbegin(), node().activity.rend(), is_wait);
    return wait == node().activity.rend() ? "no wait" : wait->wait_cause;
  }
  std::string Waiting(Caller client) { return broker().DescribeWait(client).value(); }
  std::string RemedyFor(Caller client) {
    const std::string line = Waiting(client);
    return line.substr(line.rfind("; ") + 2);
  }
};

TEST_F(OneLineTest, AWaitAndARefusalNameTheLargestOtherJobAndItsUser) {
  Take(Join(Named("small"), 3), GiB(1));
  Take(Join(Named("train"), 1), GiB(2));
  Take(Join("default/train.job-2", 1), GiB(1));
  const Caller eval = Join(Named("eval"), 2);
  Take(eval, GiB(3));
  const CallId call = Ask(eval, GiB(2), 10s);
  const std::string cause = "the 8 GiB budget is short by 1 GiB, and user1's train holds 3 GiB; ";
  EXPECT_EQ(Waiting(eval), "2 GiB on device 0: " + cause + "ask user1 to free some");
  const v1::WaiterStatus waiter = Device().waiters(0);
  EXPECT_EQ(waiter.user() + ", " + waiter.waits_for(), "user2, user1's train");
  EXPECT_EQ(waiter.holder_domain(), "default/train.job-2");
  Advance(10s);
  EXPECT_EQ(Refused(call).message, "2 GiB on device 0 was refused: " + cause + "try a longer wait");
}

TEST_F(OneLineTest, AHolderThatDoesNotAnswerIsSaidToBeStopped) {
  Idle(GiB(6), Named("train"));
  const Caller eval = Join(Named("eval"));
  Borrow(eval, GiB(4), 1min);
  Advance(30s);
  EXPECT_EQ(RemedyFor(eval), "that job seems stopped, and can spill once it is continued");
}

TEST_F(OneLineTest, AHolderThatSeesSeveralGpusCallsForTheDeviceFlag) {
  Agent& train = Busy(GiB(6), Named("train"));
  train.figures = {.why_unmovable = std::string(kSeesSeveralGpus), .unmovable = GiB(6)};
  Update(train);
  const Caller eval = Join(Named("eval"));
  Borrow(eval, GiB(4), 1min);
  EXPECT_EQ(RemedyFor(eval), "that job could spill if it were run with --device");
}

TEST_F(OneLineTest, AJobAtItsOwnMaxIsToldOfTheFlag) {
  const Caller job = RunJob(Named("train", {.max = SizeSpec(GiB(4))}));
  Take(job, GiB(4));
  const std::string line =
      "2 MiB on device 0 was refused: the job's 4 GiB max is short by 2 MiB; try `membroker run "
      "--max SIZE` (at least 5GiB, and more if the program goes on growing)";
  EXPECT_EQ(Refused(Ask(job, MiB(2))).message, line);
  const CallId patient = Ask(job, MiB(2), 1min);
  Advance(1min);
  EXPECT_EQ(Refused(patient).message, line);
}

TEST_F(OneLineTest, AJobOfTheLibraryIsToldOfNoFlag) {
  EXPECT_TRUE(Mentions(Refused(Ask(Join(Named("a", {.max = SizeSpec(GiB(1))})), GiB(2))).message,
                       {"; start the job with a max of 2GiB"}));
  const Caller large = Join(Named("b", {.min = SizeSpec(GiB(9)), .bind_on_use = true}));
  EXPECT_TRUE(Refused(Ask(large, MiB(2))).message.ends_with("; try a smaller min"));
  Lend(Busy(GiB(5), Named("train"), 1), GiB(4));
  const Caller borrower = Join(Named("c"));
  Ask(borrower, GiB(4), 1h);
  EXPECT_EQ(RemedyFor(borrower), "declare a peak");
}

TEST_F(OneLineTest, AMinBesideAnIdleJobIsToldOfThePriorityThatLetsItIn) {
  Agent& old = Idle(GiB(5), Named("old"), 1);
  JobSpec job{.min = SizeSpec(GiB(5)), .bind_on_use = true};
  const auto remedy_for = [&](uint32_t uid) {
    const Caller caller = RunJob(Named("new", job), uid);
    Ask(caller, MiB(2), 1h);
    std::string remedy = RemedyFor(caller);
    Die(caller);
    return remedy;
  };
  EXPECT_EQ(remedy_for(0), "try a smaller --min, or a higher --priority");
  EXPECT_EQ(remedy_for(2), "try a smaller --min, or ask an operator for a higher priority");
  EXPECT_EQ(RecordedCause(), "the room was kept for user1's old");

  job.priority = 1;
  const CallId call = Ask(RunJob(Named("new", job)), MiB(2), 1h);
  Obey(old);
  EXPECT_EQ(State(call), "granted");
}

TEST_F(OneLineTest, TheRecordOfAWaitSaysWhatWasInTheWay) {
  const auto cause_in = [&](const std::string& domain, Bytes size) {
    const Caller caller = Join(domain, 2);
    Ask(caller, size, 1h);
    Die(caller);
    return RecordedCause();
  };
  Set("team", Limits({}, GiB(2)));
  Take(Join({.domain = "team", .job = JobSpec{.name = "etl"}}, 1), GiB(1));
  EXPECT_EQ(cause_in("team", GiB(2)), "at team's max, 1 GiB was held by user1's etl");
  Take(Join(Named("train"), 1), GiB(2));
  EXPECT_EQ(cause_in("default", GiB(6)), "2 GiB was held by user1's train");
  Join(Named("serve", {.min = SizeSpec(GiB(3))}), 3);
  EXPECT_EQ(cause_in("default", GiB(3)), "3 GiB was guaranteed to user3's serve");
}

TEST_F(OneLineTest, TheRecordOfAWaitTellsATurnFromASpill) {
  Agent& trainer = Busy(GiB(5), Named("train"), 1);
  const Caller early = Join(Named("early"));
  Borrow(early, GiB(4), 1h);
  EXPECT_EQ(RecordedCause(), "it was the turn of user1's train");
  Die(early);
  SetIdle(trainer, true);
  Advance(1min);
  Borrow(Join(Named("late")), GiB(4), 1h);
  EXPECT_EQ(RecordedCause(), "memory had to be spilled to the host");
}

TEST_F(OneLineTest, ATurnUnderAMaxNamesTheMax) {
  Set("vision", Limits({}, GiB(4)));
  Busy(GiB(3), {.domain = "vision", .job = JobSpec{.name = "a1"}}, 1);
  const Caller second = Join({.domain = "vision", .job = JobSpec{.name = "a2"}}, 2);
  Borrow(second, GiB(2), 1h);
  EXPECT_TRUE(Mentions(Waiting(second), {"while user1's a1 has its turn, since they do not fit "
                                         "together in the 4 GiB max of 'vision';"}));
  EXPECT_EQ(RecordedCause(), "at vision's max, it was the turn of user1's a1");
}

TEST_F(OneLineTest, ARequestThatIsQueuedNamesWhoIsAhead) {
  Agent& old = Idle(GiB(6), Named("old"), 1);
  const Caller first = Join(Named("first"), 2);
  const CallId call = Borrow(first, GiB(4), 1h);
  const Caller second = Join(Named("second"), 3);
  Borrow(second, MiB(256), 1h);
  EXPECT_TRUE(Mentions(Waiting(second), {"the room is kept for user2's first, which waits"}));
  EXPECT_EQ(RecordedCause(), "it was queued behind user2's first");

  Die(second);
  Obey(old);
  ASSERT_EQ(State(call), "granted");
}

TEST_F(OneLineTest, ARequestThatIsQueuedUnderAMaxNamesTheMax) {
  Set("vision", Limits({}, GiB(4)));
  Idle(GiB(3), {.domain = "vision"}, 1);
  Borrow(Join({.domain = "vision", .job = JobSpec{.name = "first"}}, 2), GiB(2), 1h);
  const Caller second = Join("vision", 3);
  Borrow(second, MiB(256), 1h);
  EXPECT_TRUE(Mentions(Waiting(second), {"the room in the 4 GiB max of 'vision' is kept for"}));
  EXPECT_EQ(RecordedCause(), "at vision's max, it was queued behind user2's first");
}

TEST_F(OneLineTest, TheEndOfAWaitHasTheCauseThatLastedLongest) {
  Agent& trainer = Busy(GiB(5), Named("train"), 1);
  Set("team", {});
  ASSERT_TRUE(broker().FreezeDomain("team", true).ok());
  const CallId call = Borrow(Join("team", 2), GiB(4), 1h);
  EXPECT_EQ(RecordedCause(), "its domain was frozen");
  Advance(10ms);
  ASSERT_TRUE(broker().FreezeDomain("team", false).ok());
  while (Asked(trainer).zero()) Advance(100ms);
  Advance(10ms);
  Obey(trainer);
  ASSERT_EQ(State(call), "granted");
  const auto is_grant = [](const Event& event) { return event.kind == EventKind::kGrant; };
  EXPECT_EQ(std::find_if(node().activity.rbegin(), node().activity.rend(), is_grant)->wait_cause,
            "it was the turn of user1's train");
}

TEST_F(OneLineTest, TheAdviceForALargerMaxCountsWhatTheJobHolds) {
  const Caller job = RunJob(Named("train", {.max = SizeSpec(GiB(2))}));
  EXPECT_TRUE(Refused(Ask(job, GiB(4))).message.ends_with("; try `membroker run --max 4GiB`"));
  Take(job, GiB(1));
  EXPECT_TRUE(
      Mentions(Refused(Ask(job, GiB(4))).message, {"--max SIZE` (at least 5GiB, and more"}));
}

TEST_F(OneLineTest, OnlyAnOperatorIsToldToChangeADomain) {
  Set("a", Limits({}, GiB(1)));
  EXPECT_TRUE(Mentions(Refused(Ask(Join("a"), GiB(2))).message,
                       {"; try `membroker domain set a --max 2GiB`"}));
  EXPECT_TRUE(Mentions(Refused(Ask(Join("a", 1), GiB(2))).message,
                       {"; ask an operator for `membroker domain set a --max 2GiB`"}));
}

TEST_F(OneLineTest, AJobsGuaranteeIsNamedThoughTheJobHoldsNothing) {
  Join(Named("sleep", {.min = SizeSpec(GiB(4))}), 1);
  const Caller train = Join(Named("train"), 2);
  Ask(train, GiB(5), 1h);
  EXPECT_EQ(Waiting(train),
            "5 GiB on device 0: the 8 GiB budget is short by 1 GiB, and user1's sleep is "
            "guaranteed 4 GiB; it goes on when that job ends");
  EXPECT_EQ(Device().waiters(0).waits_for(), "the min of user1's sleep");
}

TEST_F(OneLineTest, AMinThatWaitsForDeclaredPeaksSaysSo) {
  Join(Named("serve", {.min = SizeSpec(GiB(1)), .peak = SizeSpec(GiB(7))}));
  const Caller next = Join(Named("next", {.min = SizeSpec(GiB(2)), .bind_on_use = true}));
  Ask(next, MiB(2), 1h);
  EXPECT_EQ(Waiting(next),
            "a min of 2 GiB on device 0: it fits, but would leave too little of the 8 GiB budget "
            "for the declared peaks; it goes on when another job ends");
}

TEST_F(OneLineTest, RoomThatWasLentIsShownAsItsOwnersWithHowToBorrowIt) {
  Agent& trainer = Busy(GiB(5), Named("train"), 1);
  Lend(trainer, GiB(4));
  EXPECT_EQ(Bytes(Device().lent_bytes()), GiB(4));
  EXPECT_EQ(Bytes(Domain("default").lent_bytes()), GiB(4));
  EXPECT_EQ(Bytes(Device().clients(0).lent_bytes()), GiB(4));
  EXPECT_EQ(broker().GetUsage(trainer.caller, 0)->size, std::nullopt) << "it declared no peak";
  const std::string cause = "4 GiB on device 0: user1's train will need its cache back; ";
  const Caller fixed = RunJob(Named("notebook", {.no_spill = true}), 2);
  Ask(fixed, GiB(4), 1h);
  EXPECT_EQ(Waiting(fixed), cause + "drop --no-spill, or declare a --peak");
  EXPECT_EQ(Device().waiters(0).waits_for(), "the cache of user1's train");
  Die(fixed);
  const Caller library = Join("default", 2);
  Ask(library, GiB(4), 1h);
  EXPECT_EQ(Waiting(library), cause + "declare a peak, as with `membroker run --peak`");
}

TEST_F(OneLineTest, ASmallLenderIsNotBlamedForALargeHolder) {
  Lend(Busy(GiB(1), Named("small"), 1), MiB(512));
  Unmovable(GiB(5), {.name = "large"});
  const Caller client = Join("default", 2);
  Ask(client, GiB(3), 1h);
  EXPECT_TRUE(Mentions(Waiting(client), {"user0's large holds 5 GiB"}));
}

TEST_F(OneLineTest, TakingTurnsIsExplainedToThePausedJobAndBothersNoHolder) {
  Agent& trainer = Busy(GiB(5), Named("train"), 1);
  Advance(1min);
  Agent& eval = Busy(MiB(2), Named("eval"), 2);
  const CallId growth = Grow(eval, GiB(4));
  EXPECT_FALSE(broker().IsPaused(eval.caller));
  Advance(500ms);
  Obey(trainer);
  Use(eval, growth);
  AskToRestore(trainer);
  Advance(6s);
  EXPECT_TRUE(broker().IsPaused(trainer.caller));
  EXPECT_TRUE(Mentions(Waiting(trainer.caller),
                       {": paused while user2's eval has its turn", "; it goes on by itself"}));
  EXPECT_EQ(Device().waiters(0).waits_for() + Device().waiters(0).holder_domain(), "its turn");
  EXPECT_EQ(broker().DescribeWaitForJob(eval.caller), "");
}

TEST_F(OneLineTest, OnlyTheJobInTheWayIsToldOfAWaitAndOnlyOfALongOne) {
  const Caller small = Join(Named("small"), 3);
  Take(small, GiB(1));
  const Caller train = Join(Named("train"), 1);
  const ChargeId held = Take(train, GiB(6));
  const Caller eval = Join(Named("eval"), 2);
  Ask(eval, GiB(4), 1h);
  Advance(4s);
  EXPECT_EQ(broker().DescribeWaitForJob(train), "");
  Advance(2s);
  EXPECT_EQ(broker().DescribeWaitForJob(train),
            "user2's eval has waited 6 s for 4 GiB on device 0, where this job holds 6 GiB");
  EXPECT_EQ(broker().DescribeWaitForJob(small) + broker().DescribeWaitForJob(eval), "");
  Free(train, held);
  EXPECT_EQ(broker().DescribeWaitForJob(train), "");
}

TEST_F(OneLineTest, AContainerLearnsNoNamesFromOutside) {
  Set("pod", {});
  Peer contained = NewPeer(2);
  contained.listener_domain = "pod";
  const Caller inside{contained.process, broker().Attach(contained, Named("inner"))->client};
  Take(inside, GiB(4));
  const Caller outside = Join(Named("train"), 1);
  Take(outside, GiB(3));
  EXPECT_TRUE(Mentions(Refused(Ask(inside, GiB(2))).message,
                       {", and a client of another domain holds 3 GiB; try a longer wait"}));
  const CallId wait = Ask(inside, GiB(2), 1h);
  EXPECT_EQ(RecordedCause(), "3 GiB was held by a client of another domain");
  broker().Cancel(wait);
  Ask(outside, GiB(2), 1h);
  Advance(6s);
  EXPECT_TRUE(Mentions(broker().DescribeWaitForJob(inside), {"a client of another domain has"}));
}

TEST_F(OneLineTest, UnusedMemoryIsSlackAndWhatWasReportedButNeverMoreThanIsHeld) {
  const Agent& agent = Busy(GiB(4), Named("train"));
  ASSERT_EQ(broker().Shrink(agent.caller, {}, agent.reservation, {}, GiB(1)), absl::OkStatus());
  ASSERT_EQ(broker().SetUnused(agent.caller, 0, GiB(2)), absl::OkStatus());
  EXPECT_EQ(Bytes(Device().clients(0).unused_bytes()), GiB(3));
  EXPECT_EQ(Bytes(Domain("default").unused_bytes()), GiB(3));
  ASSERT_EQ(broker().SetUnused(agent.caller, 0, Bytes::Unlimited()), absl::OkStatus());
  EXPECT_EQ(Bytes(Device().unused_bytes()), GiB(4));
}

}  // namespace
}  // namespace mb::core
