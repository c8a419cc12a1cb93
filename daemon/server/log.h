#pragma once

#include <cstdint>
#include <string>

// The daemon's log, on stderr. Every entry is one line, whatever its text holds. Under journald it
// starts with its level as <N>, and elsewhere with the time. No call waits for the log's reader:
// what stderr has no room for is dropped and counted, and so is a flood from one place in the code.
// Threads: any.
namespace mb::server {

// From the most urgent. The configuration's words are in this order.
enum class LogLevel : uint32_t { kError = 1, kWarning, kInfo, kDebug };

// The least urgent level that is written; kInfo at first.
void SetLogLevel(LogLevel level);
bool Logs(LogLevel level);

// Where an entry comes from. Each place has its own allowance, so that a flood hides nothing else.
struct LogPlace {
  static constexpr LogPlace Here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }

  const char* file;
  int line;
};

void LogDebug(const std::string& text, LogPlace place = LogPlace::Here());
void LogInfo(const std::string& text, LogPlace place = LogPlace::Here());
void LogWarning(const std::string& text, LogPlace place = LogPlace::Here());
void LogError(const std::string& text, LogPlace place = LogPlace::Here());

// Reports what was dropped now, rather than within a second. For a daemon that is about to exit.
void FlushLog();

// What must lead a last message on stderr for journald to show it as an error; else nothing.
std::string ErrorMark();

}  // namespace mb::server
