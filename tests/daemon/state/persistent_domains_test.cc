// How the changes made at run time combine with the configuration, at a reload and at a start.

#include "daemon/state/persistent_domains.h"

#include <gtest/gtest.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/daemon/core/broker_fixture.h"
#include "tests/daemon/core/random.h"

namespace mb::state {
namespace {

using Entries = std::map<std::string, core::DomainChange>;
using Uuids = std::vector<std::string>;

// A daemon's domains on devices of 8 GiB. It never syncs, so nothing reaches the disk.
class PersistentNode {
 public:
  explicit PersistentNode(const Entries& entries, const StoredState& stored = {},
                          const Uuids& uuids = {"GPU-a", "GPU-b"})
      : uuids_(uuids), node_(SettingsFor(uuids)), domains(node_.broker, store_, Read(entries)) {
    const StoredState decoded = DecodeStoredState(EncodeStoredState(stored)).value();
    store_.Change([decoded](StoredState& state) { state = decoded; });
    EXPECT_EQ(domains.Start(), absl::OkStatus());
  }

  ConfigBaseline Read(const Entries& entries) const {
    core::DesiredConfig desired{.budgets = std::vector<Bytes>(uuids_.size(), GiB(8))};
    for (const auto& [name, settings] : entries) desired.domains[name] = {settings};
    return {desired, uuids_};
  }
  absl::Status Reload(const Entries& entries) { return domains.Reload(Read(entries)); }
  void Set(const std::string& name, const core::DomainChange& change) {
    EXPECT_EQ(domains.Set(name, change).status(), absl::OkStatus());
  }

  const StoredState& stored() const { return store_.state(); }
  core::DomainSettings Of(const std::string& name) const {
    return node_.broker.FindDomain(name).value().settings;
  }
  DomainNotes NotesOn(const std::string& name) const {
    return domains.NotesOn(node_.broker.FindDomain(name).value());
  }
  // Each dormant setting of the domain as KEY=VALUE.
  std::string Dormant(const std::string& name) const {
    std::string text;
    for (const auto& each : NotesOn(name).dormant)
      absl::StrAppend(&text, each.key, "=", each.value, ";");
    return text;
  }
  bool HasDevice(const std::string& name) const {
    return node_.broker.FindDomain(name).value().has_device;
  }
  bool Has(const std::string& name) const { return node_.broker.FindDomain(name).ok(); }
  std::string Describe() const {
    std::string text;
    for (const core::DomainInfo& domain : node_.broker.ListDomains()) {
      const core::DomainSettings& has = domain.settings;
      absl::StrAppend(&text, domain.name, " ", has.min.ToString(), " ", has.max.ToString(), " ",
                      has.priority, " ", absl::StrJoin(has.devices, ","),
                      domain.frozen ? " frozen\n" : "\n");
    }
    return text;
  }

 private:
  static core::Settings SettingsFor(const Uuids& uuids) {
    core::Settings settings;
    for (const std::string& uuid : uuids) settings.devices.push_back({uuid, GiB(8), GiB(8)});
    return settings;
  }

  Uuids uuids_;
  core::RecordingNode node_;
  StateStore store_{"never-written", [](const std::function<void()>& /*task*/) {}};

 public:
  PersistentDomains domains;
};

SizeSpec Gigs(uint32_t count) { return SizeSpec(GiB(count)); }

TEST(PersistentDomains, AChangeHoldsUntilTheFilesOwnValueForThatKeyChanges) {
  PersistentNode node({{"a", {.max = Gigs(4), .priority = 1}}});
  node.Set("a", {.max = Gigs(2), .priority = 7});

  const Entries edited = {{"a", {.min = Gigs(1), .max = Gigs(4), .priority = 2}}};
  const PersistentNode restarted(edited, node.stored());
  ASSERT_EQ(node.Reload(edited), absl::OkStatus());
  EXPECT_EQ(node.Describe(), "a 1 GiB 2 GiB 2 \ndefault 0 B unlimited 0 \n");
  EXPECT_EQ(restarted.Describe(), node.Describe());
  ASSERT_EQ(node.NotesOn("a").overrides.size(), 1);
  EXPECT_EQ(node.NotesOn("a").overrides[0].key, "max");
  EXPECT_EQ(node.NotesOn("a").overrides[0].configured, "4 GiB");

  // Going back to the old value does not bring the change back.
  ASSERT_EQ(node.Reload({{"a", {.max = Gigs(4), .priority = 1}}}), absl::OkStatus());
  EXPECT_EQ(node.Of("a").priority, 1);
}

TEST(PersistentDomains, TheFileTakesOverADomainThatItNames) {
  PersistentNode node({});
  node.Set("a", {.max = Gigs(2), .priority = 7});
  ASSERT_EQ(node.Reload({{"a", {.max = Gigs(3)}}}), absl::OkStatus());
  EXPECT_EQ(node.Of("a").max, Gigs(3));
  EXPECT_EQ(node.Of("a").priority, 7);
  ASSERT_EQ(node.Reload({}), absl::OkStatus());
  EXPECT_FALSE(node.Has("a"));
  EXPECT_TRUE(node.stored().domains.empty());
}

TEST(PersistentDomains, ARemovalHoldsUntilTheEntryChangesOrTheDomainIsSetAgain) {
  const Entries entries = {{"a/b", {.max = Gigs(4)}}};
  PersistentNode node(entries);
  ASSERT_EQ(node.domains.Remove("a/b"), absl::OkStatus());
  EXPECT_FALSE(PersistentNode(entries, node.stored()).Has("a/b"));
  EXPECT_TRUE(PersistentNode(entries, node.stored()).Has("a"));
  EXPECT_EQ(PersistentNode({{"a/b", {.max = Gigs(5)}}}, node.stored()).Of("a/b").max, Gigs(5));

  node.Set("a/b", {.priority = 1});
  EXPECT_EQ(node.Of("a/b").max, Gigs(4));
}

TEST(PersistentDomains, RemovedNamesLeaveNothingBehind) {
  PersistentNode node({});
  for (int i = 0; i < 10; ++i) {
    node.Set(absl::StrCat("pods/", i), {.max = Gigs(1)});
    ASSERT_EQ(node.domains.Remove(absl::StrCat("pods/", i)), absl::OkStatus());
  }
  EXPECT_EQ(node.stored().domains, (StoredDomains{{"pods", {}}}));
}

TEST(PersistentDomains, AClashRefusesAReloadAndLeavesAGuaranteeDormantAtAStart) {
  PersistentNode node({{"z", {.min = Gigs(6)}}});
  node.Set("z", {.min = Gigs(1)});
  node.Set("a", {.min = Gigs(4)});
  node.Set("b", {.min = Gigs(3), .max = Gigs(3)});
  const std::string before = node.Describe();
  const StoredState stored = node.stored();

  const Entries edited = {{"z", {.min = Gigs(6)}}, {"y", {.min = Gigs(2)}}};
  EXPECT_TRUE(core::Mentions(node.Reload(edited).message(), {"10 GiB", "budget of 8 GiB"}));
  EXPECT_EQ(node.Describe(), before);
  EXPECT_EQ(node.stored(), stored);

  PersistentNode restarted(edited, stored);
  EXPECT_EQ(restarted.Of("z").min, Gigs(1));
  EXPECT_EQ(restarted.Of("a").min, Gigs(4));
  EXPECT_EQ(restarted.Of("b").min, SizeSpec());
  EXPECT_EQ(restarted.Of("b").max, Gigs(3));
  EXPECT_EQ(restarted.Dormant("b"), "min=3 GiB;");
  EXPECT_TRUE(core::Mentions(restarted.NotesOn("b").dormant[0].reason, {"budget of 8 GiB"}));

  // It blocks no reload, and comes back at a start, a reload or a change that makes room.
  EXPECT_EQ(restarted.Reload(edited), absl::OkStatus());
  EXPECT_EQ(PersistentNode({{"z", {.min = Gigs(6)}}}, restarted.stored()).Describe(), before);
  PersistentNode reloaded(edited, restarted.stored());
  ASSERT_EQ(reloaded.Reload({{"z", {.min = Gigs(6)}}}), absl::OkStatus());
  EXPECT_EQ(reloaded.Describe(), before);
  ASSERT_EQ(restarted.domains.Remove("a"), absl::OkStatus());
  EXPECT_EQ(restarted.Of("b").min, Gigs(3));
  EXPECT_EQ(restarted.Dormant("b"), "");
}

TEST(PersistentDomains, AtAStartAGuaranteeGivesWayToAStoredCapAndNeverTheReverse) {
  PersistentNode node(Entries{{"a", {}}});
  node.Set("a", {.max = Gigs(2)});
  PersistentNode restarted({{"a", {.min = Gigs(3)}}}, node.stored());
  EXPECT_EQ(restarted.Of("a").max, Gigs(2));
  EXPECT_EQ(restarted.Dormant("a"), "min=3 GiB;");
  restarted.Set("a", {.max = Gigs(3)});
  EXPECT_EQ(restarted.Of("a").min, Gigs(3));
}

TEST(PersistentDomains, WhileAChangedGuaranteeIsDormantTheFilesApplies) {
  PersistentNode node({{"a", {.min = Gigs(1)}}});
  node.Set("a", {.min = Gigs(6)});
  const PersistentNode restarted({{"a", {.min = Gigs(1)}}, {"b", {.min = Gigs(4)}}}, node.stored());
  EXPECT_EQ(restarted.Of("a").min, Gigs(1));
  EXPECT_EQ(restarted.Of("b").min, Gigs(4));
  EXPECT_EQ(restarted.Dormant("a"), "min=6 GiB;");
}

TEST(PersistentDomains, DevicesAreKeptByUuid) {
  PersistentNode node({});
  node.Set("a", {.max = Gigs(1), .devices = std::vector<DeviceIndex>{1}});
  EXPECT_EQ(PersistentNode({}, node.stored(), {"GPU-b", "GPU-c"}).Of("a").devices,
            std::vector<DeviceIndex>{0});

  PersistentNode replaced({}, node.stored(), {"GPU-c"});
  replaced.Set("a", {.priority = 1});
  EXPECT_FALSE(replaced.HasDevice("a"));
  EXPECT_EQ(replaced.Dormant("a"), "devices=GPU-b;");
  EXPECT_EQ(PersistentNode({}, replaced.stored()).Of("a").devices, std::vector<DeviceIndex>{1});

  replaced.Set("a", {.devices = std::vector<DeviceIndex>{0}});
  EXPECT_EQ(replaced.Dormant("a"), "");
}

TEST(PersistentDomains, AChildNeverMovesToTheDevicesThatItsParentWasMovedTo) {
  const auto on = [](DeviceIndex device) { return core::DomainChange{.devices = {{device}}}; };
  PersistentNode node({{"a", on(1)}});
  node.Set("a/b", on(1));
  const PersistentNode restarted({{"a", on(0)}}, node.stored());
  EXPECT_FALSE(restarted.HasDevice("a/b"));
  EXPECT_EQ(restarted.Dormant("a/b"), "devices=1;");
}

TEST(PersistentDomains, AParentThatLeavesTheFileKeepsItsRestrictionsUntilItsLastChildGoes) {
  const std::vector<std::string> ann = {"ann"};
  PersistentNode node({{"team", {.min = Gigs(1), .max = Gigs(4), .users = ann}}});
  node.Set("team/a", {});
  const PersistentNode restarted({}, node.stored());
  ASSERT_EQ(node.Reload({}), absl::OkStatus());
  const PersistentNode restarted_again({}, node.stored());
  for (const PersistentNode* each : {&std::as_const(node), &restarted, &restarted_again}) {
    EXPECT_EQ(each->Of("team").min, SizeSpec());
    EXPECT_EQ(each->Of("team").max, Gigs(4));
    EXPECT_EQ(each->Of("team").users, ann);
    EXPECT_TRUE(each->NotesOn("team").former_parent);
  }
  EXPECT_TRUE(PersistentNode({{"team", {}}}, node.stored()).Of("team").max.unlimited());

  ASSERT_EQ(node.domains.Remove("team/a"), absl::OkStatus());
  EXPECT_FALSE(node.Has("team"));
  EXPECT_TRUE(node.stored().domains.empty());
}

TEST(PersistentDomains, TheDefaultDomainLosesItsCapWithItsEntry) {
  PersistentNode node({{"default", {.max = Gigs(4)}}});
  ASSERT_EQ(node.Reload({}), absl::OkStatus());
  EXPECT_TRUE(node.Of("default").max.unlimited());
}

TEST(PersistentDomains, ARestartAtAnyPointGivesTheSameDomains) {
  const std::vector<std::string> names = {"default", "a", "a-b", "a/x", "a/x/p", "a/y", "b", "b/x"};
  for (uint64_t seed = 1; seed <= 20; ++seed) {
    core::Random random(seed);
    const auto any_name = [&] { return names[random.Below(names.size())]; };
    const auto any_change = [&](bool guarantee) {
      core::DomainChange change;
      if (guarantee && random.OneIn(2)) change.min = Gigs(static_cast<uint32_t>(random.Below(5)));
      if (random.OneIn(2)) change.max = Gigs(static_cast<uint32_t>(2 + random.Below(3)));
      if (random.OneIn(2)) change.priority = static_cast<int32_t>(random.Below(3)) - 1;
      return change;
    };
    Entries entries;
    PersistentNode node(entries);
    for (int step = 0; step < 60; ++step) {
      const std::string before = node.Describe();
      const std::string name = any_name();
      absl::Status status;
      if (random.OneIn(3)) {
        Entries next = entries;
        if (random.OneIn(2) || next.erase(name) == 0) next[name] = any_change(/*guarantee=*/false);
        status = node.Reload(next);
        if (status.ok()) entries = next;
      } else if (random.OneIn(2)) {
        status = node.domains.Remove(name);
      } else if (random.OneIn(4)) {
        status = node.domains.Freeze(name, random.OneIn(2));
      } else {
        status = node.domains.Set(name, any_change(/*guarantee=*/true)).status();
      }
      SCOPED_TRACE(absl::StrCat("seed ", seed, ", step ", step, ", ", name, ", from\n", before,
                                EncodeStoredState(node.stored())));
      if (!status.ok()) {
        ASSERT_EQ(node.Describe(), before);
      }
      ASSERT_EQ(PersistentNode(entries, node.stored()).Describe(), node.Describe());
    }
  }
}

}  // namespace
}  // namespace mb::state
