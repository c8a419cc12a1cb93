// usage: with_stand_in COMMAND...
// Runs the command on a pretend machine with one GPU, and exits as that does.

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "tests/support/fake_cuda.h"

int main(int /*count*/, char** arguments) {
  const mb::test::FakeCuda machine({mb::GiB(8)});
  for (const auto& [name, value] : machine.environment()) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  const pid_t child = fork();
  if (child == 0) {
    execvp(arguments[1], arguments + 1);
    std::perror(arguments[1]);
    _exit(EXIT_FAILURE);
  }
  int status = 0;
  return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status)
                                                                  : EXIT_FAILURE;
}
