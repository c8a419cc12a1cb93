#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/size_spec.h"
#include "membroker/client.hpp"

// The job behind `membroker run`. These functions also throw what the library does.
namespace mb::cli {

struct JobRequest {
  std::optional<SizeSpec> min;
  std::optional<SizeSpec> max;
  std::optional<SizeSpec> peak;
  std::optional<int32_t> priority;
  std::optional<std::string> devices;  // --device.
  Duration wait{};
  bool quiet = false;
};

struct Job {
  membroker::Client client;
  std::vector<std::string> uuids;  // What --device chose, in its order.
  Duration waited_before{};        // Under earlier jobs that could not have all their devices.
};

// Makes a job under `parent`. If its devices are known, this waits until its min is on all of them.
absl::StatusOr<Job> StartJob(const membroker::Client& parent, const JobRequest& request);

// The job's peak and its time spent waiting. Empty if it has had no memory.
std::string JobSummary(const Job& job);

}  // namespace mb::cli
