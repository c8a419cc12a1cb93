// What operators set holds against jobs, users and missing devices.

#include "daemon/core/domains/desired_config.h"
#include "tests/daemon/core/restart_fixture.h"

namespace mb::core {
namespace {

class OperatorLimits : public RestartTest {
 protected:
  using Names = std::vector<std::string>;

  Caller GuaranteedJob(const std::string& parent, Bytes min, int32_t priority = 0) {
    return Join({.domain = parent,
                 .job = JobSpec{.min = SizeSpec(min), .priority = priority},
                 .devices = {0}});
  }
  void StartWithQuota(const PerUser& quota) {
    settings_.per_user = quota;
    Begin();
  }
  // A new process of uid 5, whose name was looked up as `name`.
  Peer PeerCalled(const std::string& name) {
    Peer peer = NewPeer(5);
    peer.user = name;
    return peer;
  }
  // The client's domain, or the error.
  std::string Enter(const Peer& peer, const AttachRequest& request = {}) {
    const absl::StatusOr<Attachment> attachment = broker().Attach(peer, request);
    return attachment.ok() ? attachment->domain : attachment.status().ToString();
  }
};

TEST_F(OperatorLimits, ADomainsGuaranteeEndsAsFewOfTheJobsAsItNeedsLowestPriorityAndYoungestFirst) {
  GuaranteedJob("default", GiB(2));
  const Caller young = GuaranteedJob("default", GiB(2));
  GuaranteedJob("default", GiB(2), /*priority=*/1);
  GuaranteedJob("default", GiB(1), /*priority=*/-1);
  Take(young, GiB(1));

  Set("serving", Limits(GiB(3)));
  EXPECT_EQ(broker().TakeOutrankedJobs(), (Names{"default/job-4", "default/job-2"}));
  EXPECT_EQ(Bytes(Domain("default/job-1").min_bytes()), GiB(2));
  EXPECT_EQ(Bytes(Domain("default/job-2").min_bytes()), Bytes());
  EXPECT_EQ(Bytes(Domain("default/job-2").held_bytes()), GiB(1));
  Take(Join("serving"), GiB(3));

  Restart({}, [&] { Set("serving", Limits(GiB(3))); });
  EXPECT_EQ(Bytes(Domain("default/job-2").min_bytes()), Bytes());
  EXPECT_EQ(Bytes(Domain("default/job-3").min_bytes()), GiB(2));
}

TEST_F(OperatorLimits, AJobThatOnlySharesOutItsDomainsGuaranteeKeepsIt) {
  Set("team", Limits(GiB(4)));
  GuaranteedJob("default", GiB(4));
  GuaranteedJob("team", GiB(4), /*priority=*/-1);
  Set("serving", Limits(GiB(1)));
  EXPECT_EQ(broker().TakeOutrankedJobs(), Names{"default/job-1"});
}

TEST_F(OperatorLimits, ALowerCapAndAPlanOutrankNestedJobsToo) {
  Set("team", {});
  GuaranteedJob("team", GiB(4));
  GuaranteedJob("team/job-1", GiB(3));
  Set("team", Limits(Bytes(), GiB(3)));
  EXPECT_EQ(broker().TakeOutrankedJobs(), Names{"team/job-1"});

  const DesiredConfig config{.budgets = {GiB(8), GiB(8)},
                             .domains = {{"team", {}}, {"serving", {Limits(GiB(6))}}}};
  ASSERT_EQ(broker().Reconfigure(config), absl::OkStatus());
  Settle();
  EXPECT_EQ(broker().TakeOutrankedJobs(), Names{"team/job-1/job-2"});
}

TEST_F(OperatorLimits, ARefusedChangeAndAnotherJobTakeNoGuarantee) {
  GuaranteedJob("default", GiB(6));
  EXPECT_FALSE(broker().SetDomain("serving", Limits(GiB(9))).ok());
  EXPECT_FALSE(broker().Attach(NewPeer(), {.job = JobSpec{.min = SizeSpec(GiB(3))}}).ok());
  EXPECT_EQ(Bytes(Domain("default/job-1").min_bytes()), GiB(6));
  EXPECT_EQ(broker().TakeOutrankedJobs(), Names());
}

TEST_F(OperatorLimits, AUserHasOneDomainWhetherOrNotTheirNameCanBeLookedUp) {
  StartWithQuota({.max = SizeSpec(GiB(2))});
  EXPECT_EQ(Enter(PeerCalled("ann")), "users/ann");
  EXPECT_EQ(Enter(PeerCalled("5")), "users/ann");
  Restart();
  EXPECT_EQ(Enter(PeerCalled("5")), "users/ann");
  EXPECT_EQ(Enter(PeerCalled("renamed")), "users/ann");
  EXPECT_TRUE(Mentions(Enter(PeerCalled("5"), {.domain = "users/5"}), {"NOT_FOUND"}));
}

TEST_F(OperatorLimits, AUserWhoBeganWithoutANameMovesToItOnlyOnceTheyHoldNothing) {
  StartWithQuota({.max = SizeSpec(GiB(2))});
  Set("users/ann", {});
  const Peer nameless = PeerCalled("5");
  const Peer named = PeerCalled("ann");
  EXPECT_EQ(Enter(nameless), "users/5");
  EXPECT_EQ(Enter(named), "users/5");
  EXPECT_TRUE(Mentions(Enter(PeerCalled("ann"), {.domain = "users/ann"}), {"PERMISSION_DENIED"}));

  Die({nameless.process});
  Die({named.process});
  EXPECT_EQ(Enter(PeerCalled("ann")), "users/ann");
  EXPECT_TRUE(Mentions(Enter(PeerCalled("5"), {.domain = "users/5"}), {"PERMISSION_DENIED"}));
}

TEST_F(OperatorLimits, NeitherAListOnUsersNorAGuaranteeVoidsTheQuota) {
  StartWithQuota({.max = SizeSpec(GiB(2))});
  Set("users", {.users = Names{"ann"}});
  EXPECT_TRUE(Mentions(Enter(PeerCalled("ann"), {.domain = "users"}), {"void their quota"}));
  Set("users/ann", {.min = SizeSpec(GiB(3))});
  EXPECT_EQ(Bytes(Domain("users/ann").max_bytes()), GiB(3));
}

TEST_F(OperatorLimits, AJobGetsItsGuaranteeAndItsPeakBackWithItsDevice) {
  const JobSpec spec{.min = SizeSpec(GiB(2)), .peak = SizeSpec(GiB(3)), .bind_on_use = true};
  const Caller job = Join({.job = spec, .devices = {1}});
  Take(job, GiB(1), 1);
  const DeviceSpec second = settings_.devices[1];
  settings_.devices.pop_back();
  Restart();
  Restart();
  EXPECT_EQ(State(Ask(job, MiB(2))), "never_fits");
  EXPECT_EQ(broker().FindDomain("default/job-1")->settings.absent_devices, Names{"GPU-1"});

  settings_.devices.push_back(second);
  Restart();
  EXPECT_EQ(Bytes(Domain("default/job-1", 1).min_bytes()), GiB(2));
  EXPECT_EQ(Bytes(Domain("default/job-1", 1).peak_bytes()), GiB(3));
}

TEST_F(OperatorLimits, ADomainThatAdmitsNobodyStaysClosedInTheJournal) {
  Set("closed", {.restricted = true});
  Join("closed");
  Restart();
  EXPECT_TRUE(Mentions(Enter(NewPeer(5), {.domain = "closed"}), {"PERMISSION_DENIED"}));
}

}  // namespace
}  // namespace mb::core
