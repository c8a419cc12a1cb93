#pragma once

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "common/base/clock.h"

// Runs the checks of `membroker doctor`, each with a timeout, and prints what they find.
namespace mb::cli {

// The result of one check of `membroker doctor`.
struct Finding {
  enum class Verdict { kOk, kSkipped, kWarning, kFailed };

  static Finding Ok(std::string detail) { return {Verdict::kOk, std::move(detail)}; }
  static Finding Skipped(std::string why) { return {Verdict::kSkipped, std::move(why)}; }
  static Finding Warning(std::string detail, std::string fix) {
    return {Verdict::kWarning, std::move(detail), std::move(fix)};
  }
  static Finding Failed(std::string detail, std::string fix,
                        absl::StatusCode code = absl::StatusCode::kInternal) {
    return {Verdict::kFailed, std::move(detail), std::move(fix), code};
  }

  Verdict verdict = Verdict::kOk;
  std::string detail;
  std::string fix;
  absl::StatusCode code = absl::StatusCode::kOk;  // Of a failure; it decides the exit code.
};

// Runs the checks of `membroker doctor` one after another, and prints each finding as it comes.
// Threads: one. Each check runs on a thread of its own, which is abandoned if the check exceeds the
// timeout. So whatever a check uses must last as long as the process, and after a hang nobody may
// touch what that check writes.
class Checklist {
 public:
  explicit Checklist(Duration timeout) : timeout_(timeout) {}

  // Runs `check` and prints its finding. Returns false if the check failed or hung.
  bool Run(const std::string& name, std::function<Finding()> check);
  // Prints and counts a finding that the caller has made itself.
  void Add(const std::string& name, const Finding& finding);

  bool hung() const { return hung_; }
  // If any check failed, returns an error with the code of the first. Otherwise prints the verdict.
  absl::Status Conclude() const;

 private:
  const Duration timeout_;
  absl::StatusCode first_failure_ = absl::StatusCode::kOk;
  uint64_t failures_ = 0;
  uint64_t warnings_ = 0;
  bool hung_ = false;
};

}  // namespace mb::cli
