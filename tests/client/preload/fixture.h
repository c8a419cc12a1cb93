#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tests/support/test_daemon.h"

namespace mb::test {

// The driver's results, as the test programs print them.
inline const std::string kDone = "0";
inline const std::string kOutOfMemory = "2";

// A running program.cc or framework.py.
struct Program {
  Child child;

  void Tell(const std::string& command) { child.WriteLine(command); }
  std::string Answer() { return child.ReadLine().value_or("no answer: " + child.err()); }
  std::string Ask(const std::string& command) {
    Tell(command);
    return Answer();
  }
  // Throws unless each command succeeds.
  void Do(const Arguments& commands) {
    for (const std::string& command : commands) {
      if (const std::string answer = Ask(command); answer != kDone) {
        throw std::runtime_error(
            absl::StrCat("'", command, "' gave ", answer, ", after:\n", child.err()));
      }
    }
  }
  pid_t Pid() { return std::stoi(Ask("pid")); }
  int Finish() {
    child.CloseInput();
    return child.Wait().value_or(-1);
  }
  // How many lines of its standard error contain `part`.
  ptrdiff_t Said(const std::string& part) const {
    const Arguments lines = absl::StrSplit(child.err(), '\n', absl::SkipEmpty());
    return std::count_if(lines.begin(), lines.end(),
                         [&](const std::string& line) { return absl::StrContains(line, part); });
  }
};

// The real `membroker run` and daemon, on a pretend machine with two GPUs. The domain `tight` has a
// cap of 1 GiB.
class PreloadTest : public testing::Test {
 protected:
  PreloadTest()
      : PreloadTest({.backend = TestBackend::kFakeCuda,
                     .devices = {GiB(8), GiB(8)},
                     .config = "[[domain]]\nname = 'tight'\nmax = '1G'\n"}) {}
  explicit PreloadTest(DaemonOptions options) : daemon_(std::move(options)) {}

  Program Start(const std::string& flags, const Arguments& command,
                const Environment& environment = {}) const {
    Arguments line = absl::StrSplit("run " + flags + " --", ' ', absl::SkipEmpty());
    line.insert(line.end(), command.begin(), command.end());
    return {daemon_.SpawnCli(line, {.environment = environment})};
  }

  // program.cc, with a context on its device 0.
  Program Job(const std::string& flags, const std::string& route = "link") const {
    Program program = Start(flags, {TestProgram("preload_program"), route});
    program.Do({"use 0"});
    return program;
  }

  // framework.py, as "torch", "cupy" or "torch-2.4".
  Program Framework(const std::string& flags, const std::string& kind = "torch") const {
    return Start(flags,
                 {TestProgram("host"), "python3", TestProgram("preload_framework.py"), kind});
  }

  // Waits until the ledger has this much on the device, as it must once the slack has gone back.
  testing::AssertionResult Settles(Bytes size, size_t device = 0) const {
    if (Eventually([&] { return daemon_.Device(device).held == size; })) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << FormatBytes(daemon_.Device(device).held) << " is held";
  }

  ptrdiff_t Records(const std::string& kind) const {
    const std::vector<EventRecord> records = daemon_.Activity();
    return std::count_if(records.begin(), records.end(),
                         [&](const EventRecord& record) { return record.kind == kind; });
  }

  TestDaemon daemon_;
};

}  // namespace mb::test
