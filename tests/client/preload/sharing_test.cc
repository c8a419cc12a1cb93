// Jobs that do not fit together on one GPU, with the real daemon and agent: who waits, who takes
// turns, and what each sees.

#include <array>
#include <csignal>

#include "absl/strings/str_join.h"
#include "tests/client/preload/spill_fixture.h"

namespace mb::test {
namespace {

class SharingTest : public SpillTest {
 protected:
  explicit SharingTest(const std::string& config = "")
      : SpillTest(config, {"--time-scale", "0.25"}) {}

  // Whether a trainer that is stepping in the background completes a few more steps.
  static bool GoesOn(Program& trainer) {
    const int before = std::stoi(trainer.Ask("steps"));
    return Eventually([&] { return std::stoi(trainer.Ask("steps")) > before + 2; });
  }
  // Whether the program's request has waited for longer than a deadlock is allowed to last.
  static bool Waits(const Program& program) {
    return Eventually([&] { return program.Said("waiting for") > 0; });
  }
  // A movable job takes the trainer's idle cache, and ends.
  void BorrowCacheOf(Program& trainer) const {
    EXPECT_EQ(With({"plain 56"}).Finish(), 0);
    EXPECT_TRUE(Eventually([&] { return daemon_.Device().held <= MiB(8); }));
    trainer.Do({"check"});
  }
  void ExpectNoRefusal() const { EXPECT_EQ(daemon_.Failures().size(), 0); }
};

// A trainer that needs 48 of the 64 MiB, and a notebook that keeps 40.

TEST_F(SharingTest, ATrainerAndAMovableNotebookBothFinish) {
  Program trainer = Trainer({"load 8", "start 40"});
  Program notebook = With({"plain 20", "plain 20", "write 1"});
  EXPECT_TRUE(GoesOn(trainer));
  notebook.Do({"check"});
  trainer.Do({"stop", "check"});
  ExpectNoRefusal();
}

class UnmovableNotebook : public SharingTest, public testing::WithParamInterface<const char*> {};
INSTANTIATE_TEST_SUITE_P(ByTheTrainersFlags, UnmovableNotebook,
                         testing::Values("", "--no-spill", "--priority 1", "--peak 48M"));

TEST_P(UnmovableNotebook, WaitsUntilTheTrainerHasFinishedAlsoWhileThatPauses) {
  Program trainer = Trainer({"load 8", "start 40"}, GetParam());
  Program notebook = With({}, "--no-spill");
  notebook.Tell("plain 40");
  ASSERT_TRUE(Waits(notebook));
  EXPECT_TRUE(GoesOn(trainer));
  trainer.Do({"stop"});
  // Long enough for the trainer to count as idle, and for any hint to expire.
  EXPECT_EQ(notebook.child.ReadLine(std::chrono::milliseconds(700)), std::nullopt);
  trainer.Do({"step 40"});
  EXPECT_EQ(trainer.Finish(), 0);
  EXPECT_EQ(notebook.Answer(), kDone);
  ExpectNoRefusal();
}

TEST_F(SharingTest, ACacheThatWasLentIsKeptForItsOwnerAlsoAcrossARestart) {
  Program trainer = Trainer({"load 8", "step 40"});
  BorrowCacheOf(trainer);
  daemon_.Restart();
  Program notebook = With({}, "--no-spill");
  notebook.Tell("plain 40");
  ASSERT_TRUE(Waits(notebook));
  trainer.Do({"step 40"});
  EXPECT_EQ(trainer.Finish(), 0);
  EXPECT_EQ(notebook.Answer(), kDone);
}

TEST_F(SharingTest, SigtermEndsAWaitOnlyForMoreThanTheProgramHasLent) {
  for (const bool lent_enough : {false, true}) {
    SCOPED_TRACE(lent_enough);
    Program trainer = Trainer({"load 8", lent_enough ? "step 40" : "step 8"});
    const pid_t pid = trainer.Pid();
    BorrowCacheOf(trainer);
    Program urgent = With({"plain 48"}, "--no-spill --priority 1");
    trainer.Tell("interrupted allocate 0");
    ASSERT_TRUE(Waits(trainer));
    kill(pid, SIGTERM);
    if (lent_enough) {
      EXPECT_EQ(trainer.child.ReadLine(std::chrono::milliseconds(300)), std::nullopt);
      urgent.Finish();
    }
    EXPECT_EQ(trainer.Answer(), "KeyboardInterrupt");
    trainer.Do({"check"});
  }
}

TEST_F(SharingTest, WhatAProgramFreesByItselfIsAnyones) {
  Program trainer = Trainer({"load 8", "step 40"});
  BorrowCacheOf(trainer);
  trainer.Do({"step 40", "empty_cache"});
  With({"plain 56"}, "--no-spill");
}

TEST_F(SharingTest, APoolThatWasTrimmedIsKeptForItsOwner) {
  Program owner = Job("--no-spill");
  owner.Do({"pool 48", "free"});
  With({"plain 56"}).Finish();
  Program notebook = With({}, "--no-spill");
  notebook.Tell("plain 40");
  ASSERT_TRUE(Waits(notebook));
  owner.Do({"pool 48"});
  EXPECT_EQ(owner.Finish(), 0);
  EXPECT_EQ(notebook.Answer(), kDone);
}

TEST_F(SharingTest, AThirdJobsExportedMemoryCountsAgainstWhatAnUnmovableJobMayKeep) {
  Program owner = With({"plain 32"});
  Program exporter = With({"plain 24"});
  ASSERT_NE(exporter.Ask("export"), "no handle");
  ASSERT_TRUE(Eventually([&] {
    return absl::StrContains(daemon_.CliOutput({"status", "--json"}), "shared with other");
  }));
  Program notebook = With({}, "--no-spill");
  notebook.Tell("plain 24");
  ASSERT_TRUE(Waits(notebook));
  EXPECT_EQ(Spilled(), Bytes());
  exporter.Do({"free"});
  EXPECT_EQ(notebook.Answer(), kDone);
}

class ShortIdleTime : public SharingTest, public testing::WithParamInterface<const char*> {
 protected:
  ShortIdleTime() : SharingTest("[daemon]\nidle_time = '2s'\n") {}
};
INSTANTIATE_TEST_SUITE_P(ByTheTrainersFlags, ShortIdleTime, testing::Values("", "--no-spill"));

TEST_P(ShortIdleTime, AnUnmovableNotebookGetsTheCacheOnceItsOwnerHasBeenIdleForThatLong) {
  Program trainer = Trainer({"load 8", "start 40"}, GetParam());
  Program notebook = With({}, "--no-spill");
  notebook.Tell("plain 40");
  EXPECT_EQ(notebook.child.ReadLine(std::chrono::milliseconds(700)), std::nullopt);
  trainer.Do({"stop"});
  EXPECT_EQ(notebook.Answer(), kDone);
  trainer.Do({"check"});
}

// Live memory.

TEST_F(SharingTest, AColleagueRunsBesideAnIdleNotebookWhoseNextCellFindsItsData) {
  Program notebook = Trainer({"load 40"});
  Program colleague = Trainer({"load 12", "step 24"});
  EXPECT_GT(Spilled(), Bytes());
  notebook.Do({"check"});
  colleague.Do({"step 24"});
  ExpectNoRefusal();
}

TEST_F(SharingTest, ThreeBusyProgramsThatDoNotFitTakeTurnsAndKeepTheirData) {
  std::array trainers = {Trainer({}), Trainer({}), Trainer({})};
  for (Program& trainer : trainers) trainer.Tell("load 16\nstart 12");
  for (Program& trainer : trainers) {
    ASSERT_EQ(trainer.Answer(), kDone) << trainer.child.err();
    ASSERT_EQ(trainer.Answer(), kDone) << trainer.child.err();
  }
  for (Program& trainer : trainers) EXPECT_TRUE(GoesOn(trainer));
  for (Program& trainer : trainers) {
    trainer.Do({"stop", "check"});
    EXPECT_EQ(trainer.Finish(), 0);
  }
  EXPECT_GT(Records("restore"), 0);
  ExpectNoRefusal();
}

class WorkersOfOneJob : public SharingTest, public testing::WithParamInterface<const char*> {};
INSTANTIATE_TEST_SUITE_P(ByTheJobsFlags, WorkersOfOneJob,
                         testing::Values("", "--no-spill", "--max 56M", "--no-spill --max 56M"));

// Each holds its memory for longer than a deadlock is allowed to last.
TEST_P(WorkersOfOneJob, TakeTurnsAndNoneIsRefused) {
  const Arguments work = {"use",         "plain 2", "plain 24", "write 1", "sleep_on_device 600",
                          "synchronize", "check"};
  Program job =
      Start(GetParam(), {"sh", "-c", R"(for n in 1 2 3 4; do echo "$1" | $0 & done; wait)",
                         TestProgram("spill_program"), absl::StrJoin(work, "\n")});
  ASSERT_EQ(job.child.Wait(), 0);
  const std::string out = job.child.out();
  EXPECT_EQ(std::count(out.begin(), out.end(), '0'), 4 * work.size()) << out << job.child.err();
  ExpectNoRefusal();
}

// What a program sees.

TEST_F(SharingTest, ABusyNeighboursMemoryIsNotCalledFreeAndWhatIsCalledFreeCanBeHad) {
  Program trainer = Trainer({"load 8", "start 40"});
  Program sizer = Trainer({});
  ASSERT_TRUE(Eventually([&] { return sizer.Ask("sizes") == "16 64"; })) << sizer.Ask("sizes");
  sizer.Do({"load 16"});
  EXPECT_TRUE(Eventually([&] { return sizer.Ask("sizes") == "0 64"; })) << sizer.Ask("sizes");
  trainer.Do({"stop"});
  EXPECT_EQ(Records("spill"), 0);
}

TEST_F(SharingTest, AnIdleNeighboursMemoryIsFreeToAProgramThatMayBorrowIt) {
  Program idle = With({"plain 48"});
  Program movable = Trainer({});
  EXPECT_TRUE(Eventually([&] { return movable.Ask("sizes") == "64 64"; })) << movable.Ask("sizes");
  EXPECT_TRUE(Settles(MiB(48)));
  EXPECT_EQ(Trainer({}, "--no-spill").Ask("sizes"), "16 64");
}

TEST_F(SharingTest, NoNeighbourMovesTheFiguresOfAJobWithAMaxOrAPeak) {
  Program trainer = Trainer({"load 8", "start 40"});
  for (const char* flags : {"--max 32M", "--peak 32M"}) {
    EXPECT_EQ(Trainer({"load 8"}, flags).Ask("sizes"), "24 32") << flags;
  }
  trainer.Do({"stop"});
}

TEST_F(SharingTest, APeakIsNoCap) {
  EXPECT_EQ(Trainer({"load 48"}, "--peak 16M").Ask("sizes"), "0 16");
  ExpectNoRefusal();
}

// Guarantees.

// A new job also needs room for its context, which 64 MiB do not have.
class WholeGpu : public SpillTest {
 protected:
  WholeGpu()
      : SpillTest({.backend = TestBackend::kFakeCuda,
                   .context = MiB(640),
                   .arguments = {"--time-scale", "0.25"}}) {}
};

// If all ten had their min, none could reach its peak.
TEST_F(WholeGpu, JobsWaitAtTheirStartWhileTheirMinsWouldPutAPeakOutOfReach) {
  std::vector<Program> jobs;
  jobs.reserve(10);
  while (jobs.size() < 10) {
    jobs.push_back(Start("--no-spill --min 512M --peak 5G", {TestProgram("spill_program")}));
    jobs.back().Tell("use\nplain 512");
  }
  ASSERT_TRUE(Eventually([&] {
    const DeviceFigures device = daemon_.Device();
    return device.waiters > 0 && device.held == MiB(512) * (jobs.size() - device.waiters);
  })) << daemon_.CliOutput({"status"});
  for (Program& job : jobs) {
    job.Tell("plain 1536\nplain 1536\nplain 1536");
    job.child.CloseInput();
  }
  for (Program& job : jobs) {
    ASSERT_EQ(job.child.Wait(), 0) << daemon_.CliOutput({"status"});
    EXPECT_EQ(job.child.out(), "0\n0\n0\n0\n0\n") << job.child.err();
  }
  EXPECT_EQ(daemon_.Failures().size(), 0);
}

TEST_F(SharingTest, ANewMinWaitsRatherThanTakeARunningJobsCache) {
  Program trainer = Trainer({"load 8", "step 40"});
  Program guaranteed = Start("--min 40M", {"echo", "started"});
  ASSERT_TRUE(Waits(guaranteed));
  trainer.Do({"step 40"});
  EXPECT_EQ(guaranteed.child.out(), "");
  EXPECT_EQ(trainer.Finish(), 0);
  EXPECT_EQ(guaranteed.Answer(), "started");
}

TEST_F(SharingTest, ARequestWaitsForAnotherJobsMinToEnd) {
  Program running = With({"plain 2"});
  Program guaranteed = With({}, "--min 40M");
  running.Tell("plain 48");
  ASSERT_TRUE(Waits(running));
  EXPECT_EQ(running.Said("is guaranteed 40 MiB"), 1) << running.child.err();
  EXPECT_EQ(guaranteed.Finish(), 0);
  EXPECT_EQ(running.Answer(), kDone);
  ExpectNoRefusal();
}

// The queue.

TEST_F(SharingTest, WhatFitsIsGrantedPastAStoppedWaiterWhichIsStillServedInTheEnd) {
  Program holder = With({"plain 8"}, "--no-spill");
  Program large = With({});
  const pid_t pid = large.Pid();
  large.Tell("plain 60");
  ASSERT_TRUE(Waits(large));
  kill(pid, SIGSTOP);
  Program small = With(Arguments(4, "plain 2"), "--no-spill");
  kill(pid, SIGCONT);
  EXPECT_EQ(small.Finish() + holder.Finish(), 0);
  EXPECT_EQ(large.Answer(), kDone);
}

TEST_F(SharingTest, APeakThatIsNotInUseHoldsNoRequestUp) {
  Program resting = With({"plain 2"}, "--peak 60M");
  With({"plain 8"});
  With({"plain 8"}, "--no-spill");
  ExpectNoRefusal();
}

TEST_F(SharingTest, AnUnlimitedWaitLastsUntilThereIsRoom) {
  Program holder = With({"plain 48"}, "--no-spill");
  Program starting = Start("--wait unlimited --min 24M", {"echo", "started"});
  Program running = With({}, "--wait unlimited");
  running.Tell("plain 24");
  ASSERT_TRUE(Waits(starting) && Waits(running));
  EXPECT_EQ(holder.Finish(), 0);
  EXPECT_EQ(running.Answer(), kDone);
  EXPECT_EQ(starting.Answer(), "started");
}

// The daemon waits 1.5 s for an answer, and would go on reclaiming for 6 s.
class SlowDaemon : public SpillTest {
 protected:
  SlowDaemon() : SpillTest("", {"--time-scale", "6"}) {}
};

TEST_F(SlowDaemon, AnAgentWhoseCacheIsOutOfReachAnswersByTheNoticesDeadline) {
  Program stuck = Trainer({"step 48", "lock_allocator"}, "--no-spill", {{"MEMBROKER_DEBUG", "1"}});
  Program waiter = With({});
  waiter.Tell("plain 48");
  ASSERT_TRUE(Eventually([&] { return stuck.Said("asked for") > 0; }));
  EXPECT_TRUE(Eventually([&] { return stuck.Said("answered") > 0; }, std::chrono::seconds(5)));
}

}  // namespace
}  // namespace mb::test
