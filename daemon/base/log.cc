#include "daemon/base/log.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <climits>
#include <csignal>
#include <ctime>
#include <map>
#include <mutex>
#include <string_view>
#include <system_error>
#include <thread>

#include "absl/strings/str_format.h"
#include "common/base/clock.h"
#include "common/base/text.h"
#include "daemon/base/stderr_writer.h"

namespace mb {
namespace {

// Even with every byte escaped, an entry fits in what a pipe takes whole or not at all.
constexpr size_t kMaxLogText = (PIPE_BUF - 64) / 4;
// One site may write this many entries at once, and then one in each interval.
constexpr int kLogBurst = 200;
constexpr Duration kLogInterval = std::chrono::milliseconds(100);
constexpr Duration kDropReportDelay = std::chrono::seconds(1);

std::atomic<LogLevel> log_level = LogLevel::kInfo;

std::string JournaldPrefix(LogLevel level) {
  constexpr std::array kSyslogPriorities = {3, 4, 6, 7};
  return absl::StrFormat("<%d>", kSyslogPriorities.at(static_cast<size_t>(level) - 1));
}

std::string TimeAndLevel(LogLevel level) {
  constexpr std::array kNames = {"error", "warning", "info", "debug"};
  const uint64_t milliseconds = SystemClock().WallNanos() / 1'000'000;
  const auto seconds = static_cast<time_t>(milliseconds / 1000);
  tm local{};
  std::array<char, 32> date{};
  static_cast<void>(strftime(date.data(), date.size(), "%F %T", localtime_r(&seconds, &local)));
  return absl::StrFormat("%s.%03d %s: ", date.data(), milliseconds % 1000,
                         kNames.at(static_cast<size_t>(level) - 1));
}

class StderrLog {
 public:
  void Write(LogLevel level, const std::string& text, LogSite site) {
    const std::lock_guard lock(mutex_);
    RateLimit& limit = sites_[{site.file, site.line}];
    const Instant now = SystemClock().Now();
    if (limit.full_at > now + kLogInterval * (kLogBurst - 1)) {
      limit.level = level;
      limit.latest = text.substr(0, kMaxLogText);
      ++limit.dropped;
      return ReportSoon();
    }
    limit.full_at = std::max(limit.full_at, now) + kLogInterval;
    if (!ReportUnread() || !Put(level, text)) ++unread_;
    if (unread_ > 0 || !writer_.FlushRest()) ReportSoon();
  }

  void Flush() {
    const std::lock_guard lock(mutex_);
    Report();
  }

 private:
  struct RateLimit {
    Instant full_at{};  // When the site may write a full burst again.
    uint64_t dropped = 0;
    LogLevel level = LogLevel::kInfo;
    std::string latest;
  };

  bool Put(LogLevel level, const std::string& text) {
    return writer_.Write((journald_ ? JournaldPrefix(level) : TimeAndLevel(level)) +
                         Printable(text.substr(0, kMaxLogText)) +
                         (text.size() > kMaxLogText ? "...\n" : "\n"));
  }

  // Both return whether there is nothing left to report.
  bool ReportUnread() {
    if (unread_ > 0 && Put(LogLevel::kWarning, "log entries dropped while nobody read them: " +
                                                   std::to_string(unread_))) {
      unread_ = 0;
    }
    return unread_ == 0;
  }
  bool Report() {
    if (!ReportUnread()) return false;
    for (auto& [site, limit] : sites_) {
      if (limit.dropped == 0) continue;
      if (!Put(limit.level, absl::StrFormat("log entries dropped in a flood: %d, the last: %s",
                                            limit.dropped, limit.latest))) {
        return false;
      }
      limit.dropped = 0;
    }
    return writer_.FlushRest();
  }

  // The thread lasts only while there is something to report. If it cannot be had, the next drop
  // tries again.
  void ReportSoon() {
    if (reporting_) return;
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      std::thread([this] { ReportUntilDone(); }).detach();
      reporting_ = true;
    } catch (const std::system_error&) {
      reporting_ = false;
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void ReportUntilDone() {
    for (bool more = true; more;) {
      std::this_thread::sleep_for(kDropReportDelay);
      const std::lock_guard lock(mutex_);
      more = reporting_ = !Report();
    }
  }

  const bool journald_ = StderrWriter::IsJournald();
  std::mutex mutex_;
  StderrWriter writer_;
  std::map<std::pair<std::string_view, int>, RateLimit> sites_;
  uint64_t unread_ = 0;
  bool reporting_ = false;
};

StderrLog& TheLog() {
  // Never destroyed: gRPC's threads may still log while the process exits.
  static auto* const log = new StderrLog;
  return *log;
}

void LogAt(LogLevel level, const std::string& text, LogSite site) {
  if (IsLogged(level)) TheLog().Write(level, text, site);
}

}  // namespace

void SetLogLevel(LogLevel level) { log_level = level; }
bool IsLogged(LogLevel level) { return level <= log_level; }

void LogDebug(const std::string& text, LogSite site) { LogAt(LogLevel::kDebug, text, site); }
void LogInfo(const std::string& text, LogSite site) { LogAt(LogLevel::kInfo, text, site); }
void LogWarning(const std::string& text, LogSite site) { LogAt(LogLevel::kWarning, text, site); }
void LogError(const std::string& text, LogSite site) { LogAt(LogLevel::kError, text, site); }

void FlushLog() { TheLog().Flush(); }

std::string JournaldErrorPrefix() {
  return StderrWriter::IsJournald() ? JournaldPrefix(LogLevel::kError) : "";
}

}  // namespace mb
