#pragma once

#include <functional>
#include <vector>

#include "daemon/device/task_queue.h"
#include "daemon/server/config/config.h"
#include "daemon/server/runtime/event_loop.h"
#include "daemon/state/persistent_domains.h"

namespace mb::server {

// Reads the configuration again, and puts all of it in force or none of it.
// Ownership: borrows its constructor's references, and must live for as long as the loop runs.
// Threads: only the event loop's. The file is read and checked on a thread of its own.
class Reloader {
 public:
  // Reads the file, and applies the flags over it. It may block.
  using Load = std::function<absl::StatusOr<Config>()>;
  // Each part of the daemon changes in two phases. Its Prepare does whatever can fail, and returns
  // a Commit for the rest, which cannot. If another part fails, the Commit is destroyed without
  // having run, and its destruction must undo the preparation.
  using Commit = std::function<void()>;
  using Prepare = std::function<absl::StatusOr<Commit>(const Config& next)>;
  using Done = std::function<void(const absl::Status&)>;

  // `config` is the one in force; it is replaced after the commits. `done` follows each reload.
  Reloader(EventLoop& loop, Config& config, std::vector<device::DeviceInfo> devices,
           state::PersistentDomains& domains, Load load, Done done);

  void Add(Prepare part) { parts_.push_back(std::move(part)); }

  // Starts a reload. If one is under way, which may have read the file already, another follows it.
  // `answer`, if given, gets the outcome of the first reload that begins after this call.
  void Request(Done answer = nullptr);

 private:
  struct Loaded {
    Config config;
    state::ConfigBaseline baseline;
  };

  absl::StatusOr<Loaded> Read() const;
  absl::Status Apply(Loaded loaded);

  EventLoop& loop_;
  Config& config_;
  const std::vector<device::DeviceInfo> devices_;
  state::PersistentDomains& domains_;
  const Load load_;
  const Done done_;
  std::vector<Prepare> parts_;
  std::vector<Done> answers_;  // For the next reload.
  bool reading_ = false;
  bool asked_again_ = false;
  device::TaskQueue reader_{1};
};

}  // namespace mb::server
