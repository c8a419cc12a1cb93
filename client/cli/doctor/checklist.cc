#include "client/cli/doctor/checklist.h"

#include <array>
#include <future>
#include <thread>

#include "absl/strings/str_format.h"
#include "client/cli/base/output.h"
#include "common/base/text.h"

namespace mb::cli {

bool Checklist::Run(const std::string& name, std::function<Finding()> check) {
  std::packaged_task<Finding()> task(std::move(check));
  std::future<Finding> result = task.get_future();
  std::thread thread(std::move(task));
  if (result.wait_for(std::min<Duration>(timeout_, std::chrono::hours(24))) ==
      std::future_status::timeout) {
    thread.detach();
    hung_ = true;
    Add(name, Finding::Failed("no answer within " + FormatDuration(timeout_),
                              "see whether `nvidia-smi` hangs too, and what `dmesg` says; if the "
                              "node is only slow, raise --timeout"));
    return false;
  }
  thread.join();
  const Finding finding = result.get();
  Add(name, finding);
  return finding.verdict != Finding::Verdict::kFailed;
}

void Checklist::Add(const std::string& name, const Finding& finding) {
  constexpr std::array kVerdicts = {"ok", "skip", "WARN", "FAIL"};
  std::string text =
      absl::StrFormat("%-4s  %-11s  %s\n", kVerdicts.at(static_cast<size_t>(finding.verdict)), name,
                      Printable(finding.detail));
  if (!finding.fix.empty()) text += absl::StrFormat("%19sfix: %s\n", "", Printable(finding.fix));
  // The checks go on if standard output is closed, so that the exit code is still right.
  Print(text).IgnoreError();
  if (finding.verdict == Finding::Verdict::kWarning) ++warnings_;
  if (finding.verdict == Finding::Verdict::kFailed && failures_++ == 0) {
    first_failure_ = finding.code;
  }
}

absl::Status Checklist::Conclude() const {
  if (failures_ > 0) return {first_failure_, Plural(failures_, "check") + " failed"};
  return Print(warnings_ == 0 ? "All is well.\n"
                              : "It works, with " + Plural(warnings_, "warning") + ".\n");
}

}  // namespace mb::cli
