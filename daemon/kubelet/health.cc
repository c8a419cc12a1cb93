#include "daemon/kubelet/health.h"

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/base/clock.h"
#include "common/base/status_macros.h"
#include "common/os/files.h"
#include "daemon/base/state_file.h"

namespace mb::kubelet {
namespace {

// Well above a round in which every call times out.
constexpr Duration kLongestRound = std::chrono::minutes(2);

Duration SinceBoot() { return SystemClock().Now().time_since_epoch(); }

// The problem that the latest round found, if any.
absl::StatusOr<std::string> ReadHealth(const std::string& path) {
  const absl::StatusOr<std::string> text = ReadFileStart(path, 4096);
  if (!text.ok()) {
    return absl::UnavailableError("the plugin is not running: " +
                                  std::string(text.status().message()));
  }
  const std::pair<std::string, std::string> parts = absl::StrSplit(*text, absl::MaxSplits('\n', 1));
  int64_t written = 0;
  if (!absl::SimpleAtoi(parts.first, &written) || Duration(written) > SinceBoot() ||
      Duration(written) < SinceBoot() - kLongestRound) {
    return absl::UnavailableError("the plugin has not finished a round in " +
                                  FormatDuration(kLongestRound));
  }
  return parts.second;
}

}  // namespace

absl::Status ReportHealth(const std::string& path, const absl::Status& readiness) {
  const std::string text = absl::StrFormat("%d\n%s", SinceBoot().count(), readiness.message());
  return ReplaceFile(path, text, Durability::kSurvivesKill).status();
}

absl::Status ProbeAlive(const std::string& path) { return ReadHealth(path).status(); }

absl::Status ProbeReady(const std::string& path) {
  MB_ASSIGN_OR_RETURN(const std::string problem, ReadHealth(path));
  return problem.empty() ? absl::OkStatus() : absl::UnavailableError(problem);
}

}  // namespace mb::kubelet
