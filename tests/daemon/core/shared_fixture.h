#pragma once

#include <string>
#include <vector>

#include "tests/daemon/core/broker_fixture.h"

namespace mb::core {

// Adds the steps of a shared buffer's life.
class SharedTest : public BrokerTest {
 protected:
  static constexpr Duration kLong = std::chrono::hours(1);

  CallId Open(Caller client, const OpenRequest& request) {
    const CallId call = node().NextCall();
    broker().OpenShared(call, client, request);
    Settle();
    return call;
  }
  CallId Race(Caller client, const std::string& name, Duration wait = kLong) {
    return Open(client, {.name = name, .mode = SharedMode::kGetOrCreate, .wait = wait});
  }

  // As State(), but "claimed" or "opened" for a success.
  std::string Outcome(CallId call) {
    if (State(call) != "granted") return State(call);
    return Result(call).sealed ? "opened" : "claimed";
  }
  const Opened& Result(CallId call) { return std::get<Opened>(node().answers.at(call)); }
  absl::Status Error(CallId call) { return std::get<absl::Status>(node().answers.at(call)); }

  // These two expect success at once.
  SharedUseId Hold(Caller client, const std::string& name) {
    return Result(Open(client, {.name = name})).use;
  }
  SharedUseId Claim(Caller client, const std::string& name) {
    return Result(Open(client, {.name = name, .mode = SharedMode::kCreate})).use;
  }

  ChargeId Fresh(Caller client, Bytes size) {
    return Granted(Ask(client, {.size = size, .to_share = true})).id;
  }
  absl::Status Seal(Caller client, const SealRequest& request) {
    absl::Status status = broker().SealShared(client, request).status();
    Settle();
    return status;
  }
  SharedUseId Fill(Caller client, SharedUseId claim, Bytes size, bool keep = false) {
    EXPECT_EQ(
        Seal(client, {.use = claim, .segment = Fresh(client, size), .size = size, .keep = keep}),
        absl::OkStatus());
    return claim;
  }
  SharedUseId Make(Caller client, const std::string& name, Bytes size, bool keep = false) {
    return Fill(client, Claim(client, name), size, keep);
  }
  void MakePublic(Caller client, const std::string& name, Bytes size) {
    const SharedUseId claim = Claim(client, name);
    EXPECT_EQ(Seal(client,
                   {.use = claim, .segment = Fresh(client, size), .size = size, .is_public = true}),
              absl::OkStatus());
  }
  void Close(Caller client, SharedUseId use) {
    EXPECT_EQ(broker().CloseShared(client, {.use = use}), absl::OkStatus());
    Settle();
  }
  // Leaves a kept buffer that nobody has open.
  void Put(const std::string& domain, const std::string& name, Bytes size) {
    const Caller client = Join(domain);
    Make(client, name, size, /*keep=*/true);
    Die(client);
  }
  absl::Status Remove(const std::string& name, uint32_t uid = 0,
                      std::optional<uint32_t> owner = {}) {
    absl::Status status = broker().RemoveShared(NewPeer(uid), {name, owner});
    Settle();
    return status;
  }

  std::vector<SharedStatus> List(uint32_t uid = 0) { return broker().ListShared(NewPeer(uid)); }
  // With spaces between.
  std::string Names(uint32_t uid = 0) {
    std::string names;
    for (const SharedStatus& buffer : List(uid)) names += (names.empty() ? "" : " ") + buffer.name;
    return names;
  }
};

}  // namespace mb::core
