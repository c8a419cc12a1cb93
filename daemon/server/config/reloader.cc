#include "daemon/server/config/reloader.h"

#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "daemon/server/config/core_setup.h"

namespace mb::server {
namespace {

absl::Status CheckFixedKeys(const Config& now, const Config& next) {
  std::vector<const char*> changed;
  if (next.socket != now.socket) changed.push_back("socket");
  if (next.backend != now.backend) changed.push_back("backend");
  if (next.backing != now.backing) changed.push_back("backing");
  if (next.state_dir != now.state_dir) changed.push_back("state_dir");
  if (next.failure_ring != now.failure_ring) changed.push_back("failure_ring");
  if (next.activity_ring != now.activity_ring) changed.push_back("activity_ring");
  if (next.driver_timeout != now.driver_timeout) changed.push_back("driver_timeout");
  if (changed.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s in [daemon] cannot change while the daemon runs; undo that, or restart the daemon",
      absl::StrJoin(changed, " and ")));
}

}  // namespace

Reloader::Reloader(EventLoop& loop, Config& config, std::vector<device::DeviceInfo> devices,
                   state::PersistentDomains& domains, Load load, Done done)
    : loop_(loop),
      config_(config),
      devices_(std::move(devices)),
      domains_(domains),
      load_(std::move(load)),
      done_(std::move(done)) {}

void Reloader::Request(Done answer) {
  if (answer) answers_.push_back(std::move(answer));
  asked_again_ = std::exchange(reading_, true);
  if (asked_again_) return;
  reader_.Push([this, answers = std::exchange(answers_, {})] {
    loop_.Post([this, answers, loaded = std::make_shared<absl::StatusOr<Loaded>>(Read())] {
      const absl::Status outcome = loaded->ok() ? Apply(std::move(**loaded)) : loaded->status();
      done_(outcome);
      for (const Done& waiting : answers) waiting(outcome);
      reading_ = false;
      if (asked_again_) Request();
    });
  });
}

absl::StatusOr<Reloader::Loaded> Reloader::Read() const {
  MB_ASSIGN_OR_RETURN(Config config, load_());
  MB_ASSIGN_OR_RETURN(state::ConfigBaseline baseline, MakeConfigBaseline(config, devices_));
  return Loaded{std::move(config), std::move(baseline)};
}

absl::Status Reloader::Apply(Loaded loaded) {
  if (loaded.config.blank && !config_.blank) {
    return absl::InvalidArgumentError(
        "the file is empty, as one is while it is being written; to drop every setting, leave "
        "`version = 1` in it");
  }
  MB_RETURN_IF_ERROR(CheckFixedKeys(config_, loaded.config));
  std::vector<Commit> commits;
  for (const Prepare& prepare : parts_) {
    MB_ASSIGN_OR_RETURN(commits.emplace_back(), prepare(loaded.config));
  }
  // Last, because it cannot be taken back.
  if (const absl::Status status = domains_.Reload(std::move(loaded.baseline)); !status.ok()) {
    return {
        status.code(),
        absl::StrFormat("the file is valid by itself, but not with the daemon's clients and the "
                        "changes made by `membroker domain`: %s",
                        status.message())};
  }
  for (const Commit& commit : commits) commit();
  config_ = std::move(loaded.config);
  SetLogLevel(config_.log_level);
  return absl::OkStatus();
}

}  // namespace mb::server
