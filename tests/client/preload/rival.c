// Stands for a program that has its own copies of the libraries that are linked into the agent.

#include <unistd.h>

__attribute__((visibility("default"))) void membroker_connect(void) { _exit(99); }
__attribute__((visibility("default"))) void nghttp2_submit_request(void) { _exit(99); }
