#include "common/os/job_environment.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <map>

#include "common/os/files.h"
#include "common/os/socket_path.h"

namespace mb::test {
namespace {

using Variables = std::map<std::string, std::string>;

// What ReadJobEnvironment gives in a process that has only `variables`, below a chain of holders of
// `jobs`, of which the outermost comes first.
std::string ReadBelow(const std::vector<JobEnvironment>& jobs, const Variables& variables) {
  std::array<int, 2> ends{};
  EXPECT_EQ(pipe(ends.data()), 0);
  const UniqueFd reader(ends[0]);
  UniqueFd writer(ends[1]);
  if (const pid_t child = fork(); child != 0) {
    writer.Reset();
    waitpid(child, nullptr, 0);
    return ReadToEnd(reader.get());
  }
  for (const JobEnvironment& job : jobs) {
    dup2(MakeJobEnvironmentFile(job).get(), STDIN_FILENO);
    if (fork() != 0) _exit(wait(nullptr) < 0);
    dup2(writer.get(), STDIN_FILENO);
  }
  clearenv();
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  const JobEnvironment job = ReadJobEnvironment();
  const std::string text =
      job.socket + "|" + job.domain + "|" + job.wait + (job.quiet ? "|quiet|" : "||") + job.starter;
  _exit(write(writer.get(), text.data(), text.size()) < 0);
}

const JobEnvironment kOuter{.socket = "/a.sock", .domain = "team/job-1", .wait = "1s"};
const JobEnvironment kInner{
    .socket = "/b.sock", .domain = "default/job-2", .wait = "2s", .quiet = true, .starter = "/mb"};

TEST(JobEnvironment, WhatIsMissingComesFromTheNearestJob) {
  EXPECT_EQ(ReadBelow({kOuter, kInner}, {}), "/b.sock|default/job-2|2s|quiet|/mb");
  EXPECT_EQ(ReadBelow({kOuter}, {{kSocketVariable, "/a.sock"}}), "/a.sock|team/job-1|1s||");
}

TEST(JobEnvironment, TheProcesssOwnVariablesWin) {
  EXPECT_EQ(ReadBelow({kOuter}, {{kWaitVariable, "9s"}}), "/a.sock|team/job-1|9s||");
  EXPECT_EQ(ReadBelow({kOuter}, {{kDomainVariable, "other"}}), "/a.sock|other|1s||");
  EXPECT_EQ(ReadBelow({kInner},
                      {{kSocketVariable, "/b.sock"}, {kDomainVariable, ""}, {kWaitVariable, "3s"}}),
            "/b.sock||3s||");
}

TEST(JobEnvironment, AJobOnAnotherDaemonIsPassedOver) {
  EXPECT_EQ(ReadBelow({kOuter, kInner}, {{kSocketVariable, "/a.sock"}}), "/a.sock|team/job-1|1s||");
  EXPECT_EQ(ReadBelow({kOuter, kInner}, {{kSocketVariable, "/c.sock"}}), "/c.sock||||");
}

}  // namespace
}  // namespace mb::test
