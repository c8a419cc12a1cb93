#pragma once

#include <functional>
#include <vector>

#include "daemon/device/task_queue.h"
#include "daemon/server/config.h"
#include "daemon/server/event_loop.h"
#include "daemon/state/domain_keeper.h"

namespace mb::server {

// Reads the configuration again, and puts all of it in force or none of it.
// Ownership: borrows its constructor's references, and must live for as long as the loop runs.
// Threads: the loop's. The file is read and checked on a thread of its own.
class Reloader {
 public:
  // The file under the flags. It may block.
  using Load = std::function<absl::StatusOr<Config>()>;
  // A part of the daemon first does whatever can fail, and returns the rest, which cannot. If
  // another part fails, that is destroyed without having run, and must then undo the preparation.
  using Commit = std::function<void()>;
  using Prepare = std::function<absl::StatusOr<Commit>(const Config& next)>;
  using Done = std::function<void(const absl::Status&)>;

  // `config` is the one in force; it is replaced after the commits. `done` follows each reload.
  Reloader(EventLoop& loop, Config& config, std::vector<device::DeviceInfo> devices,
           state::DomainKeeper& domains, Load load, Done done);

  void Add(Prepare part) { parts_.push_back(std::move(part)); }

  // If a reload is under way, which may have read the file already, another follows it. `answer`,
  // if given, gets the outcome of the first reload that begins after this call.
  void Request(Done answer = nullptr);

 private:
  struct Loaded {
    Config config;
    state::Baseline baseline;
  };

  absl::StatusOr<Loaded> Read() const;
  absl::Status Apply(Loaded loaded);

  EventLoop& loop_;
  Config& config_;
  const std::vector<device::DeviceInfo> devices_;
  state::DomainKeeper& domains_;
  const Load load_;
  const Done done_;
  std::vector<Prepare> parts_;
  std::vector<Done> answers_;  // For the next reload.
  bool reading_ = false;
  bool asked_again_ = false;
  device::TaskQueue reader_{1};
};

}  // namespace mb::server
