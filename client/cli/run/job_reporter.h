#pragma once

#include <atomic>
#include <future>

#include "client/cli/run/job.h"

namespace mb::cli {

// Prints what `run` has to say about its job. It asks the daemon on other threads and ignores
// errors, since a daemon that has gone or is stopped must neither delay the exit nor change its
// code. Ownership: borrows the job. Both must last until the process ends.
class JobReporter {
 public:
  JobReporter(const Job& job, bool quiet) : job_(job), quiet_(quiet) {}

  // Warns, once, if some of the job's processes bypass the broker. Does not wait.
  void Check();
  // The same, and then prints the job's peak, waiting time and spills. Waits briefly.
  void Finish();

 private:
  void WarnOfBypass();
  void PrintSummary() const;

  const Job& job_;
  const bool quiet_;
  std::atomic<bool> warned_ = false;
  std::future<void> check_;
};

}  // namespace mb::cli
