#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "common/os/unique_fd.h"
#include "tests/support/eventually.h"

namespace mb::test {

using Arguments = std::vector<std::string>;

// Changes to the test's own environment. std::nullopt removes a variable.
using Environment = std::map<std::string, std::optional<std::string>>;

struct ChildOptions {
  Environment environment;
  // Run as this user, with the group of the same number. Needs root; see CanRunAs.
  std::optional<uid_t> uid;
};

// A process with its three standard streams connected to the test.
// Ownership: the process is killed when the Child is destroyed, or when the thread that made the
// Child ends, so a crashed test leaves nothing behind.
// Threads: one at a time.
class Child {
 public:
  // `arguments[0]` is a path, or a name on $PATH. One that cannot be run exits with 127.
  explicit Child(const Arguments& arguments, const ChildOptions& options = {});
  Child(Child&& other) noexcept;
  ~Child();

  pid_t pid() const { return pid_; }

  // False if the process has closed its input.
  bool Write(std::string_view text);
  bool WriteLine(const std::string& line) { return Write(line + "\n"); }
  void CloseInput() { input_.Reset(); }

  // The next line of output without its newline; nothing at the output's end or the timeout.
  std::optional<std::string> ReadLine(Duration timeout = kPatience);
  // Skips to the next line that contains `part`.
  std::optional<std::string> ReadUntil(std::string_view part, Duration timeout = kPatience);

  // Does nothing once Wait has seen the exit.
  void Signal(int signal) const;
  // The exit code, or 128 plus the signal that ended it; nothing if it runs past the timeout.
  std::optional<int> Wait(Duration timeout = kPatience);

  // Output that Wait or ReadLine collected and no ReadLine has returned.
  const std::string& out() const { return unread_; }
  // Everything written to standard error so far.
  std::string err() const;

 private:
  // Collects output that arrives by `deadline`; false if none did.
  bool Collect(Instant deadline);

  pid_t pid_ = -1;
  std::optional<int> exit_code_;
  UniqueFd input_;
  UniqueFd output_;
  UniqueFd errors_;
  std::string unread_;
};

struct RunResult {
  // As Child::Wait; -1 if the program was killed for running past its timeout.
  int exit_code = -1;
  std::string out;
  std::string err;
};
std::ostream& operator<<(std::ostream& stream, const RunResult& result);

// Runs a program to its end, with empty input. (GoogleTest's fixtures hide the name `Run`.)
RunResult RunProgram(const Arguments& arguments, const ChildOptions& options = {},
                     Duration timeout = kPatience);

// Whether this process can start the built programs as `uid`.
bool CanRunAs(uid_t uid);

}  // namespace mb::test
