// Shared buffers across a restart.

#include "tests/daemon/core/restart_fixture.h"

namespace mb::core {
namespace {

class SharedRestartTest : public RestartTest {
 protected:
  static constexpr uint32_t kOwner = 1000;
  static constexpr uint32_t kStranger = 1001;

  // The creator claims "x" and allocates for it.
  ChargeId Prepare(Backing backing) {
    claim_ = Claim(creator_, "x");
    return id_ = Granted(Ask(creator_, {.size = MiB(4), .backing = backing, .to_share = true})).id;
  }
  void Publish(bool keep = false) {
    ASSERT_EQ(
        Seal(creator_, {claim_, id_, 0, MiB(4), {{{"t", "uint8", Bytes(), {9}}}, "mine"}, keep}),
        absl::OkStatus());
  }
  absl::Status HandBack(Caller from) {
    absl::Status status =
        broker().HandBack(from.process, id_, [](const Sealed&) { return absl::OkStatus(); });
    Settle();
    return status;
  }

  Caller creator_ = Join("default", kOwner);
  Caller reader_ = Join("default", kOwner);
  SharedUseId claim_{};
  ChargeId id_{};
};

TEST_F(SharedRestartTest, AnOpenWaitsForTheDescriptorAndGetsTheSameBuffer) {
  Prepare(Backing::kVmm);
  Publish();
  const SharedMetadata metadata = List().at(0).sealed->metadata;
  for (int round = 0; round < 2; ++round) {
    Restart();
    const CallId open = Open(reader_, {.name = "x"});
    const CallId race = Race(reader_, "x", {});
    EXPECT_EQ(Outcome(open), "waiting");
    EXPECT_EQ(Outcome(Open(reader_, {.name = "x", .mode = SharedMode::kCreate})), "ALREADY_EXISTS");
    EXPECT_EQ(broker().DescriptorsWantedFrom(creator_), std::vector{id_});
    ASSERT_EQ(HandBack(creator_), absl::OkStatus());

    EXPECT_EQ(Outcome(race), "opened");
    EXPECT_EQ(Result(open).sealed->id, id_);
    EXPECT_EQ(Result(open).sealed->metadata, metadata);
    EXPECT_EQ(broker().MemoryOf(reader_.process, id_), id_);
    EXPECT_EQ(Bytes(Device().held_bytes()), MiB(4));
  }
  Die(creator_);
  Die(reader_);
  EXPECT_EQ(Bytes(Device().held_bytes()), Bytes());
}

TEST_F(SharedRestartTest, OnlyAHolderOfTheCreatorsUserOrAnOperatorMayHandItBack) {
  Prepare(Backing::kVmm);
  ASSERT_EQ(Seal(creator_, {.use = claim_, .segment = id_, .size = MiB(4), .is_public = true}),
            absl::OkStatus());
  const Caller stranger = Join("default", kStranger);
  const Caller idle = Join("default", kOwner);
  const Caller root = Join("default");
  for (const Caller user : {stranger, root}) {
    ASSERT_EQ(Outcome(Open(user, {.name = "x", .owner = kOwner})), "opened");
  }
  Restart();

  EXPECT_TRUE(broker().DescriptorsWantedFrom(stranger).empty());
  EXPECT_TRUE(absl::IsPermissionDenied(HandBack(stranger)));
  EXPECT_TRUE(absl::IsFailedPrecondition(HandBack(idle)));
  EXPECT_TRUE(absl::IsFailedPrecondition(HandBack({ProcessId{9999}})));
  EXPECT_EQ(List().at(0).state, SharedState::kLost);
  EXPECT_EQ(HandBack(root), absl::OkStatus());
  const auto replace = [](const Sealed&) { return absl::InternalError("it was replaced"); };
  EXPECT_EQ(broker().HandBack(creator_.process, id_, replace), absl::OkStatus());
}

TEST_F(SharedRestartTest, AStoppedHolderDelaysOthersOnlyBrieflyAndMayHandItBackLate) {
  Prepare(Backing::kVmm);
  Publish();
  Restart();
  const CallId brief = Open(reader_, {.name = "x"});
  const CallId patient = Open(reader_, {.name = "x", .wait = kLong});
  Advance(settings_.timing.hand_back);
  EXPECT_TRUE(Mentions(Error(brief).message(), {"can no longer be opened", "pid 101"}));
  ASSERT_EQ(HandBack(creator_), absl::OkStatus());
  EXPECT_EQ(Outcome(patient), "opened");

  Restart();
  const CallId race = Race(reader_, "x");
  Advance(settings_.timing.hand_back);
  EXPECT_EQ(Outcome(race), "claimed");
}

TEST_F(SharedRestartTest, AnIpcBufferSaysThatItIsLostStaysChargedAndCanBeFilledAgain) {
  Prepare(Backing::kIpc);
  Publish(/*keep=*/true);
  Restart();

  const absl::Status error = Error(Open(reader_, {.name = "x"}));
  EXPECT_TRUE(absl::IsNotFound(error));
  EXPECT_TRUE(Mentions(error.message(), {"'x' can no longer be opened", "restarted", "ipc"}));
  EXPECT_TRUE(absl::IsFailedPrecondition(HandBack(creator_)));
  EXPECT_EQ(List().at(0).state, SharedState::kLost);
  EXPECT_EQ(Bytes(Device().held_bytes()), MiB(4));

  Fill(reader_, Result(Race(reader_, "x")).use, MiB(2));
  EXPECT_EQ(Bytes(Device().held_bytes()), MiB(6));
  Close(creator_, claim_);
  EXPECT_EQ(Bytes(Device().held_bytes()), MiB(2));
  EXPECT_NE(Result(Open(creator_, {.name = "x"})).sealed->id, id_);
}

TEST_F(SharedRestartTest, AKeptBufferThatNobodyHoldsSurvivesOnlyWithItsDescriptor) {
  Prepare(Backing::kVmm);
  Publish(/*keep=*/true);
  Die(creator_);
  const Caller maker = Join("default", kOwner);
  Make(maker, "y", MiB(2), /*keep=*/true);
  Die(maker);
  Restart({id_});

  EXPECT_EQ(Names(), "x");
  EXPECT_EQ(Bytes(Device().held_bytes()), MiB(4));
  EXPECT_TRUE(Mentions(Error(Open(reader_, {.name = "y"})).message(), {"can no longer be opened"}));
  Close(reader_, Hold(reader_, "x"));
  EXPECT_EQ(Remove("x", kOwner), absl::OkStatus());
  EXPECT_EQ(node().devices[0].backed, Bytes());
  EXPECT_EQ(Bytes(Device().cached_bytes()), Bytes());
}

TEST_F(SharedRestartTest, EachBufferKeepsItsOwnerAndHowItWasSealed) {
  Prepare(Backing::kVmm);
  Publish();
  const Caller stranger = Join("default", kStranger);
  const SealRequest seal{
      .use = Claim(stranger, "x"), .keep = true, .is_public = true, .evictable = true};
  ASSERT_EQ(Seal(stranger, seal), absl::OkStatus());
  Restart({id_});

  EXPECT_EQ(Result(Open(reader_, {.name = "x"})).sealed->id, id_);
  EXPECT_EQ(Outcome(Open(stranger, {.name = "x", .owner = kOwner})), "NOT_FOUND");
  EXPECT_TRUE(Result(Open(reader_, {.name = "x", .owner = kStranger})).sealed->evictable);
}

TEST_F(SharedRestartTest, AFillGoesOnAcrossARestart) {
  Prepare(Backing::kVmm);
  Restart();
  const CallId race = Race(reader_, "x");
  Advance(std::chrono::minutes(1));
  Publish();
  EXPECT_EQ(Outcome(race), "waiting");
  ASSERT_EQ(HandBack(creator_), absl::OkStatus());
  EXPECT_EQ(Outcome(race), "opened");
}

TEST_F(SharedRestartTest, TheSealOfAnIpcSegmentFromBeforePassesTheNameToTheNextFiller) {
  Prepare(Backing::kIpc);
  Restart();
  const CallId race = Race(reader_, "x");
  Publish();
  EXPECT_EQ(Outcome(race), "claimed");
  EXPECT_EQ(Bytes(Device().held_bytes()), MiB(4));
}

TEST_F(SharedRestartTest, ASegmentFromAPoolStillCannotBeSealed) {
  Free(creator_, Take(creator_, MiB(4)));
  const ChargeId pooled = Take(creator_, MiB(4));
  const SharedUseId claim = Claim(creator_, "x");
  Restart();
  Restart();
  EXPECT_TRUE(absl::IsInvalidArgument(Seal(creator_, {claim, pooled, 0, MiB(4)})));
}

TEST_F(SharedRestartTest, RepeatedCallsTakeEffectOnce) {
  Prepare(Backing::kVmm);
  Publish();
  Put("default", "y", MiB(2));
  const SharedUseId closed = Hold(reader_, "x");
  const Peer root = NewPeer();
  const ClientId remover = broker().Attach(root, {}).value().client;
  const auto act = [&] {
    const CallId open = Open(reader_, {.id = RequestId{1}, .name = "x"});
    EXPECT_EQ(HandBack(creator_), absl::OkStatus());
    EXPECT_EQ(Outcome(open), "opened");
    Publish();
    EXPECT_EQ(broker().CloseShared(reader_, {RequestId{2}, closed}), absl::OkStatus());
    EXPECT_EQ(broker().RemoveShared(root, {"y", {}, remover, RequestId{1}}), absl::OkStatus());
    return Result(Open(reader_, {RequestId{3}, "z", SharedMode::kCreate})).use;
  };
  const SharedUseId claim = act();
  Restart();
  EXPECT_EQ(act(), claim);

  Close(creator_, claim_);
  EXPECT_EQ(broker().CloseShared(reader_, {.undo = RequestId{1}}), absl::OkStatus());
  EXPECT_EQ(Bytes(Device().held_bytes()), Bytes());
}

TEST_F(SharedRestartTest, ABufferOnAnAbsentDeviceCanStillBeClosed) {
  Prepare(Backing::kVmm);
  Publish(/*keep=*/true);
  settings_.devices.erase(settings_.devices.begin());
  Restart();
  EXPECT_EQ(Outcome(Open(reader_, {.name = "x"})), "NOT_FOUND");
  Close(creator_, claim_);
  EXPECT_EQ(Names(), "");
}

}  // namespace
}  // namespace mb::core
