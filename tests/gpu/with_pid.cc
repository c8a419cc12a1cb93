// usage: unshare --pid --fork --mount-proc with_pid PID PROGRAM [ARGUMENT...]
// Runs a program under a chosen pid in a new PID namespace, as a container might by chance.

#include <linux/sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstdio>
#include <string>

int main(int argc, char** argv) {
  if (argc < 3) {
    std::fputs("usage: with_pid PID PROGRAM [ARGUMENT...]\n", stderr);
    return 2;
  }
  const pid_t wanted = std::stoi(argv[1]);
  clone_args arguments{};
  arguments.exit_signal = SIGCHLD;
  arguments.set_tid = reinterpret_cast<uintptr_t>(&wanted);
  arguments.set_tid_size = 1;
  const long child = syscall(SYS_clone3, &arguments, sizeof arguments);
  if (child == 0) execvp(argv[2], argv + 2);
  int status = 0;
  if (child <= 0 || wait(&status) < 0) {
    std::perror("with_pid");
    return 127;
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
