// Putting a whole configuration in force under running clients.

#include "daemon/core/domains/desired_config.h"

#include "tests/daemon/core/shared_fixture.h"

namespace mb::core {
namespace {

class Reconfiguring : public SharedTest {
 protected:
  static DesiredConfig PlanOf(const std::map<std::string, DomainChange>& domains,
                              Bytes budget = GiB(8)) {
    DesiredConfig config{.budgets = {budget}};
    for (const auto& [name, settings] : domains) config.domains[name] = {settings};
    return config;
  }
  absl::Status TryPlan(const DesiredConfig& config) {
    absl::Status status = broker().Reconfigure(config);
    Settle();
    return status;
  }
  void Enact(const DesiredConfig& config) { EXPECT_EQ(TryPlan(config), absl::OkStatus()); }
  bool Exists(const std::string& name) { return broker().FindDomain(name).ok(); }
};

TEST_F(Reconfiguring, MovesAGuaranteeInEitherDirectionAndKeepsChargesAndGenerations) {
  Enact(PlanOf({{"a", Limits(GiB(6))}, {"b", {}}}));
  Take(Join("a"), GiB(1));
  const DomainInfo before = Info("a");

  Enact(PlanOf({{"a", {}}, {"b", Limits(GiB(6))}}));
  EXPECT_EQ(Bytes(Domain("a").min_bytes()), Bytes());
  EXPECT_EQ(Bytes(Domain("b").min_bytes()), GiB(6));
  Enact(PlanOf({{"a", Limits(GiB(6))}, {"b", {}}}));
  EXPECT_EQ(Bytes(Domain("a").min_bytes()), GiB(6));
  EXPECT_EQ(Bytes(Domain("a").held_bytes()), GiB(1));
  EXPECT_EQ(Info("a").id, before.id);
  EXPECT_EQ(Info("a").generation, before.generation);
}

TEST_F(Reconfiguring, APlanWhoseGuaranteesDoNotFitChangesNothing) {
  Enact(PlanOf({{"a", Limits(Bytes(), GiB(6))}, {"old", {}}}));
  const Caller job = Join({.domain = "a", .job = JobSpec{.min = SizeSpec(GiB(4))}});

  const absl::Status refused = TryPlan(PlanOf({{"a", {}}, {"new/x", Limits(GiB(5))}}, GiB(4)));
  EXPECT_TRUE(Mentions(refused.message(), {"5 GiB", "budget of 4 GiB"}));
  EXPECT_EQ(Bytes(Domain("a").max_bytes()), GiB(6));
  EXPECT_FALSE(Info("old").retired);
  EXPECT_FALSE(Exists("new"));
  EXPECT_EQ(Bytes(Domain("a/job-1").min_bytes()), GiB(4));
  Take(job, GiB(6));

  Set("new", {});
  EXPECT_EQ(Info("new").generation, 1);
}

TEST_F(Reconfiguring, RefusesToChangeTheKindUnderClientsOrToTakeAJobsName) {
  Enact(PlanOf({{"a", {}}}));
  Join("a");
  Join({.domain = "a", .job = JobSpec{}});
  EXPECT_TRUE(Mentions(TryPlan(PlanOf({{"a", {.kind = DomainKind::kCache}}})).message(),
                       {"'a' has clients"}));
  EXPECT_TRUE(Mentions(TryPlan(PlanOf({{"a/job-1/x", {}}})).message(), {"'a/job-1' is a job"}));
}

TEST_F(Reconfiguring, ARaisedBudgetGrantsAWaiterAndALoweredOneTakesNothingAway) {
  Enact(PlanOf({}, GiB(4)));
  const Caller client = Join("default");
  Take(client, GiB(3));
  const CallId call = Ask(Join("default"), GiB(2), std::chrono::minutes(1));
  EXPECT_EQ(State(call), "waiting");
  Enact(PlanOf({}, GiB(6)));
  EXPECT_EQ(State(call), "granted");

  Enact(PlanOf({}, GiB(2)));
  EXPECT_EQ(Bytes(Device().held_bytes()), GiB(5));
  EXPECT_EQ(Refused(Ask(client, MiB(2))).failure.source, FailureSource::kPhysical);
}

TEST_F(Reconfiguring, AnIdleDomainThatIsLeftOutGoesAndComesBackAsANewGeneration) {
  Enact(PlanOf({{"a/b", Limits(GiB(1))}}));
  Enact(PlanOf({}));
  EXPECT_EQ(broker().ListDomains().size(), 1);
  Enact(PlanOf({{"a/b", {}}}));
  EXPECT_EQ(Info("a/b").generation, 2);
}

TEST_F(Reconfiguring, ADomainInUseRetiresAndEndsWithItsLastClient) {
  Enact(PlanOf({{"a/b", Limits(GiB(4), GiB(4))}}));
  const Caller job = Join({.domain = "a/b", .job = JobSpec{}});
  Take(job, GiB(1));

  Enact(PlanOf({{"c", Limits(GiB(5))}}));
  EXPECT_TRUE(Info("a/b").retired);
  EXPECT_EQ(Bytes(Domain("a/b").min_bytes()), Bytes());
  EXPECT_EQ(Bytes(Domain("a/b").max_bytes()), GiB(4));
  EXPECT_TRUE(Mentions(broker().Attach(NewPeer(), {.domain = "a/b"}).status().message(),
                       {"no longer in the configuration"}));
  EXPECT_FALSE(broker().SetDomain("a/b/c", {}).ok());

  const Caller child_process = Join("a/b/job-1");
  Take(child_process, GiB(1));
  Die(job);
  EXPECT_EQ(Bytes(Domain("a").held_bytes()), GiB(1));
  Die(child_process);
  EXPECT_FALSE(Exists("a"));
}

TEST_F(Reconfiguring, ARetiredDomainKeepsItsSharedBuffersUntilTheyAreRemoved) {
  Enact(PlanOf({{"a", {}}}));
  Put("a", "weights", MiB(64));
  Enact(PlanOf({}));
  EXPECT_EQ(Bytes(Domain("a").held_bytes()), MiB(64));
  EXPECT_EQ(Remove("weights"), absl::OkStatus());
  EXPECT_FALSE(Exists("a"));
}

TEST_F(Reconfiguring, ARetiredDomainThatIsPutBackIsTheSameGeneration) {
  Enact(PlanOf({{"a", {}}}));
  const Caller client = Join("a");
  Enact(PlanOf({}));
  Enact(PlanOf({{"a", Limits(GiB(1))}}));
  Die(client);
  EXPECT_EQ(Bytes(Domain("a").min_bytes()), GiB(1));
  EXPECT_EQ(Info("a").generation, 1);
  Join("a");
}

TEST_F(Reconfiguring, UsersDomainsFollowTheQuotaUnlessTheyHaveLimitsOfTheirOwn) {
  DesiredConfig config = PlanOf({{"users/ann", {}},
                                 {"users/bob", Limits(Bytes(), GiB(5))},
                                 {"users/eve/work", Limits(GiB(3))}});
  config.per_user = PerUser{.max = SizeSpec(GiB(2))};
  Enact(config);
  EXPECT_EQ(Bytes(Domain("users/ann").max_bytes()), GiB(2));
  EXPECT_EQ(Bytes(Domain("users/bob").max_bytes()), GiB(5));
  EXPECT_EQ(Bytes(Domain("users/eve").max_bytes()), GiB(3)) << "its guarantee needs that much";
}

}  // namespace
}  // namespace mb::core
