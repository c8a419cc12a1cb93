#pragma once

#include <cstdint>
#include <string>

// The log of the daemon and of the device plugin, on stderr. Every entry is one line, whatever its
// text holds. Under journald a line starts with its level as <N>, and elsewhere with the time. No
// call waits for the log's reader: entries that stderr has no room for are dropped and counted, and
// so is a flood of entries from one line of the code.
// Threads: any.
namespace mb {

// Most urgent first. ParseLogLevel() relies on this order.
enum class LogLevel : uint32_t { kError = 1, kWarning, kInfo, kDebug };

// Sets the least urgent level that is written. The default is kInfo.
void SetLogLevel(LogLevel level);
bool IsLogged(LogLevel level);

// The line of code that an entry comes from. Each site has a rate limit of its own, so that a flood
// from one hides no other's entries.
struct LogSite {
  static constexpr LogSite Here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }

  const char* file;
  int line;
};

void LogDebug(const std::string& text, LogSite site = LogSite::Here());
void LogInfo(const std::string& text, LogSite site = LogSite::Here());
void LogWarning(const std::string& text, LogSite site = LogSite::Here());
void LogError(const std::string& text, LogSite site = LogSite::Here());

// Logs the counts of dropped entries now, rather than within a second. Call it before exiting.
void FlushLog();

// The prefix that makes journald show a line on stderr as an error. Empty if stderr is not
// journald.
std::string JournaldErrorPrefix();

}  // namespace mb
