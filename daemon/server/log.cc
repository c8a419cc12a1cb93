#include "daemon/server/log.h"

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
#include "daemon/server/log_stream.h"

namespace mb::server {
namespace {

// Even with every byte escaped, an entry fits in what a pipe takes whole or not at all.
constexpr size_t kMaxLogText = (PIPE_BUF - 64) / 4;
// One place may write this many entries at once, and then one in each interval.
constexpr int kLogBurst = 200;
constexpr Duration kLogInterval = std::chrono::milliseconds(100);
constexpr Duration kDropReportDelay = std::chrono::seconds(1);

std::atomic<LogLevel> log_level = LogLevel::kInfo;

std::string JournalMark(LogLevel level) {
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
  void Write(LogLevel level, const std::string& text, LogPlace place) {
    const std::lock_guard lock(mutex_);
    Allowance& allowance = places_[{place.file, place.line}];
    const Instant now = SystemClock().Now();
    if (allowance.whole_at > now + kLogInterval * (kLogBurst - 1)) {
      allowance.level = level;
      allowance.latest = text.substr(0, kMaxLogText);
      ++allowance.dropped;
      return ReportSoon();
    }
    allowance.whole_at = std::max(allowance.whole_at, now) + kLogInterval;
    if (!ReportUnread() || !Put(level, text)) ++unread_;
    if (unread_ > 0 || !stream_.Finish()) ReportSoon();
  }

  void Flush() {
    const std::lock_guard lock(mutex_);
    Report();
  }

 private:
  struct Allowance {
    Instant whole_at{};  // When the place may write a full burst again.
    uint64_t dropped = 0;
    LogLevel level = LogLevel::kInfo;
    std::string latest;
  };

  bool Put(LogLevel level, const std::string& text) {
    return stream_.Write((journal_ ? JournalMark(level) : TimeAndLevel(level)) +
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
    for (auto& [place, allowance] : places_) {
      if (allowance.dropped == 0) continue;
      if (!Put(allowance.level, absl::StrFormat("log entries dropped in a flood: %d, the last: %s",
                                                allowance.dropped, allowance.latest))) {
        return false;
      }
      allowance.dropped = 0;
    }
    return stream_.Finish();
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

  const bool journal_ = LogStream::IsJournal();
  std::mutex mutex_;
  LogStream stream_;
  std::map<std::pair<std::string_view, int>, Allowance> places_;
  uint64_t unread_ = 0;
  bool reporting_ = false;
};

StderrLog& TheLog() {
  // Never destroyed: gRPC's threads may still log while the process exits.
  static auto* const log = new StderrLog;
  return *log;
}

void LogAt(LogLevel level, const std::string& text, LogPlace place) {
  if (Logs(level)) TheLog().Write(level, text, place);
}

}  // namespace

void SetLogLevel(LogLevel level) { log_level = level; }
bool Logs(LogLevel level) { return level <= log_level; }

void LogDebug(const std::string& text, LogPlace place) { LogAt(LogLevel::kDebug, text, place); }
void LogInfo(const std::string& text, LogPlace place) { LogAt(LogLevel::kInfo, text, place); }
void LogWarning(const std::string& text, LogPlace place) { LogAt(LogLevel::kWarning, text, place); }
void LogError(const std::string& text, LogPlace place) { LogAt(LogLevel::kError, text, place); }

void FlushLog() { TheLog().Flush(); }

std::string ErrorMark() { return LogStream::IsJournal() ? JournalMark(LogLevel::kError) : ""; }

}  // namespace mb::server
