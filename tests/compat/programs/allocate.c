// Uses CUDA, and keeps its memory until its input ends. With an argument, a forked child does that.

#include <sys/wait.h>
#include <unistd.h>

#include "use_cuda.h"

int main(int count, char** arguments) {
  (void)arguments;
  int status = 0;
  if (count > 1 && fork() != 0) return wait(&status) < 0 || status != 0;
  UseCuda();
  while (getchar() != EOF) {
  }
  return 0;
}
