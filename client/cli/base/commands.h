#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

// The entry points of the `membroker` program's commands; each is defined in its command's folder.
// A command takes its arguments as they were typed, checks all of them before it changes anything,
// and prints its own results. `socket` is the value of --socket, or empty for the default socket.
namespace mb::cli {

// The text of an option's value, or nothing if the option was not given.
using Flag = std::optional<std::string>;

absl::Status ShowStatus(const std::string& socket, bool json);

struct TopFlags {
  Flag device;
  Flag interval;
  bool once = false;
};

absl::Status Top(const std::string& socket, const TopFlags& flags);

struct DomainFlags {
  Flag min;
  Flag max;
  Flag priority;
  Flag kind;
  Flag devices;
  Flag users;
  Flag groups;
  Flag pool;
  Flag max_cached_bytes;
  Flag max_cached_buffers;
  Flag max_size_buckets;
  Flag reclaim_at;
  bool anyone = false;
  bool as_default = false;
  bool not_as_default = false;
};

absl::Status SetDomain(const std::string& socket, const std::string& name,
                       const DomainFlags& flags);
absl::Status ListDomains(const std::string& socket, bool json);
absl::Status RemoveDomain(const std::string& socket, const std::string& name);
absl::Status FreezeDomain(const std::string& socket, const std::string& name, bool frozen);

absl::Status AddListener(const std::string& socket, const std::string& domain, const Flag& folder);
absl::Status ListListeners(const std::string& socket, bool json);
absl::Status RemoveListener(const std::string& socket, const std::string& domain,
                            const Flag& folder);

struct HoldFlags {
  Flag device;
  Flag wait;
  Flag peak;
  Flag duration;
};

absl::Status Hold(const std::string& socket, const std::string& domain, const std::string& size,
                  const HoldFlags& flags);

struct BufferFlags {
  Flag domain;
  Flag device;
  Flag wait;
  Flag owner;
  bool is_public = false;
};

absl::Status PutBuffer(const std::string& socket, const std::string& name, const std::string& path,
                       const BufferFlags& flags);
absl::Status GetBuffer(const std::string& socket, const std::string& name, const std::string& path,
                       const BufferFlags& flags);
absl::Status ListBuffers(const std::string& socket, bool json);
absl::Status RemoveBuffer(const std::string& socket, const std::string& name,
                          const BufferFlags& flags);

struct RunFlags {
  Flag name;
  Flag domain;
  Flag device;
  Flag min;
  Flag max;
  Flag peak;
  Flag priority;
  Flag wait;
  bool quiet = false;
  bool no_spill = false;
};

// `membroker run`. Returns only if `command` was not started, and then perhaps in a child whose
// exit code this process takes. Otherwise this process ends with the command's exit code or signal.
absl::Status RunCommand(const std::string& socket, const RunFlags& flags,
                        const std::vector<std::string>& command);
// `membroker env`.
absl::Status PrintExports(const std::string& socket, const Flag& domain, const Flag& wait);

struct SlurmFlags {
  Flag settings;
  Flag shards;
};

absl::Status PrintSlurmConfig(const std::string& socket, const SlurmFlags& flags);
absl::Status RunTaskProlog(const std::string& socket, const SlurmFlags& flags);

struct ContainerFlags {
  Flag min;
  Flag max;
  Flag priority;
  Flag devices;
};

absl::Status PrintContainerArguments(const std::string& socket, const Flag& name,
                                     const ContainerFlags& flags);
// Prints what `container args` must print after any failure.
void KeepContainerFromStarting();
absl::Status RemoveContainer(const std::string& socket, const std::string& name);

struct EventsFlags {
  Flag ring;
  Flag device;
  Flag since;
  Flag sequence;
  Flag file;
  Flag domain;
  Flag pid;
  Flag after;
  Flag before;
  Flag trace;
  bool follow = false;
  bool bounds = false;
  bool json = false;
};

absl::Status ShowEvents(const std::string& socket, const EventsFlags& flags);

// `subject` is a pid, a domain or a job.
absl::Status Why(const std::string& socket, const Flag& subject);
absl::Status Evict(const std::string& socket, const std::string& subject);
// `subject` is a pid or a job.
absl::Status Suspend(const std::string& socket, const std::string& subject);
absl::Status Resume(const std::string& socket, const std::string& subject);

absl::Status Demo(const std::string& backing);
// The hidden `demo --play-server`: a client with a failure callback, which `hold` cannot play. The
// demo starts it as a child process.
absl::Status DemoServer(const std::string& socket);

}  // namespace mb::cli
