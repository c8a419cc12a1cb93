// The format of the state file.

#include "daemon/state/stored_state.h"

#include <gtest/gtest.h>

#include "tests/integration/expect.h"

namespace mb::state {
namespace {

// As the first release with a state file wrote it.
constexpr const char* kVersionOne =
    "membroker-state 1 b002cfd2\n"
    "domain old configured removed file.max=250000ppm\n"
    "domain vision/train frozen devices=GPU-b kind=2 max=unlimited min=1073741824 priority=-3 "
    "users=ann,domain\\040users\n"
    "listener pod domain=vision/train\n";

TEST(StoredState, MigratesVersionOne) {
  const StoredState state = DecodeStoredState(kVersionOne).value();
  EXPECT_TRUE(EncodeStoredState(state).starts_with("membroker-state 2 "));
  EXPECT_EQ(DecodeStoredState(EncodeStoredState(state)).value(), state);
  EXPECT_TRUE(state.configuration_has_limits);
  EXPECT_TRUE(state.domains.at("old").removed);
  EXPECT_EQ(FromValues(*state.domains.at("old").configured, {})->max, SizeSpec::Share(250'000));
  EXPECT_EQ(state.listeners.at("pod").at("domain"), "vision/train");

  const StoredDomain& train = state.domains.at("vision/train");
  const core::DomainChange change = FromValues(train.changed, {"GPU-a", "GPU-b"}).value();
  EXPECT_TRUE(train.frozen);
  EXPECT_EQ(change.min, SizeSpec(GiB(1)));
  EXPECT_EQ(change.max, SizeSpec::Unlimited());
  EXPECT_EQ(change.priority, -3);
  EXPECT_EQ(change.kind, DomainKind::kCache);
  EXPECT_EQ(change.devices, std::vector<DeviceIndex>{1});
  EXPECT_EQ(change.users, (std::vector<std::string>{"ann", "domain users"}));
}

TEST(StoredState, KeepsAnyText) {
  const std::string odd = std::string("a,b %2C=\\040 \"'\n\x1b\xff") + '\0' + "7";
  const std::vector<std::string> users = {odd, "frozen"};
  const StoredState state{.domains = {{"a", {.changed = ToValues({.users = users}, {})}}},
                          .listeners = {{odd, {{odd, odd}, {"empty", ""}}}}};
  const StoredState decoded = DecodeStoredState(EncodeStoredState(state)).value();
  EXPECT_EQ(decoded, state);
  EXPECT_EQ(FromValues(decoded.domains.at("a").changed, {})->users, users);
}

TEST(StoredState, RefusesEveryTruncationAndEveryFlippedBit) {
  const std::string whole = kVersionOne;
  for (size_t at = 0; at < whole.size(); ++at) {
    EXPECT_FALSE(DecodeStoredState(whole.substr(0, at)).ok()) << at;
    for (unsigned bit = 0; bit < 8; ++bit) {
      std::string flipped = whole;
      flipped[at] = static_cast<char>(static_cast<unsigned char>(flipped[at]) ^ (1U << bit));
      EXPECT_FALSE(DecodeStoredState(flipped).ok()) << at << " " << bit;
    }
  }
}

TEST(StoredState, RefusesNonsenseUnderARightChecksum) {
  for (const char* lines :
       {"domain\n", "domain a\ndomain a\n", "domain ../a\n", "table a\n", "domain a max=4G\n",
        "domain a max=1000001ppm\n", "domain a size=1\n", "domain a min=1 min=2\n",
        "domain a file.min=1\n", "domain a\\\n", "domain a priority=4294967296\n", "listener a b\n",
        "domain a restricted=yes\n", "configuration a\n"}) {
    EXPECT_TRUE(test::FailsWith(DecodeStoredState(AddStoredStateHeader(lines)).status(),
                                absl::StatusCode::kDataLoss, {"damaged in the line"}))
        << lines;
  }
}

}  // namespace
}  // namespace mb::state
