// A client process for tests. It connects to the domain in its argument, and then answers each
// command on its input with one line: "ok" and perhaps a value, or "error CODE MESSAGE".

#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "membroker/membroker.hpp"

namespace {

using namespace membroker::literals;

// A static object, so that `exit` ends the handles while the library's threads run.
struct Actor {
  membroker::Client client;
  membroker::Client job;
  std::vector<membroker::Buffer> buffers;
  membroker::ReuseHold hold;
  membroker::Heap heap;
  void* block = nullptr;
} actor;

template <typename Call>
bool FailsAsForked(const Call& call) {
  try {
    call();
  } catch (const membroker::Error& error) {
    return error.code() == MEMBROKER_ERROR_FORKED && std::strstr(error.what(), "exec") != nullptr;
  }
  return false;
}

// What a forked child finds wrong, if anything.
std::string InspectAfterFork(void* inherited_memory) {
  for (int fd = 3; fd < 256; ++fd) {
    struct stat file {};
    if (fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode)) return "inherited a socket";
  }
  if (msync(inherited_memory, 1, MS_ASYNC) == 0) return "inherited a mapping";
  const bool refused = FailsAsForked([] { actor.client.Allocate(2_MiB); }) &&
                       FailsAsForked([] { actor.buffers.front().data(); }) &&
                       FailsAsForked([] { actor.heap.Allocate(256, nullptr); }) &&
                       FailsAsForked([] { membroker::Client::Connect(); });
  return refused ? "" : "a call did not fail as it should";
}

bool forked = false;

// A child never touches what it inherits, and has lost the threads that point to it.
extern "C" __attribute__((visibility("default"))) int __lsan_is_turned_off() { return forked; }

// The child exits normally, with all its destructors, or else lingers until its input ends.
std::string Fork(bool linger) {
  void* memory = actor.buffers.front().data();
  const pid_t child = fork();
  if (child == 0) {
    forked = true;
    const std::string problem = InspectAfterFork(memory);
    std::cerr << problem;
    pollfd hangup{.fd = STDIN_FILENO};
    if (linger) poll(&hangup, 1, -1);
    std::exit(problem.empty() ? 0 : 1);
  }
  int status = 0;
  if (!linger) waitpid(child, &status, 0);
  return std::to_string(linger ? child : status);
}

// Leaves with frees parked, and others under way in a second thread.
[[noreturn]] void ExitWhileFreeing(uint64_t count) {
  std::vector<membroker::Buffer> others;
  for (uint64_t i = 0; i < count; ++i) {
    (i % 2 == 0 ? actor.buffers : others).push_back(actor.client.Allocate(2_MiB));
  }
  std::thread([own = std::move(others)]() mutable { own.clear(); }).detach();
  for (size_t i = 0; i < actor.buffers.size() / 2; ++i) actor.buffers[i].FreeAfter(nullptr);
  std::exit(0);
}

std::string Allocate(std::istream& in, bool lazy) {
  uint64_t size = 0;
  int device = 0;
  in >> size >> device;
  actor.buffers.push_back(actor.client.Allocate(size, {.device = device, .lazy = lazy}));
  return "";
}

std::string Perform(const std::string& command, std::istream& in) {
  if (command == "allocate" || command == "lazy") return Allocate(in, command == "lazy");
  std::string word;
  in >> word;
  const uint64_t number = std::strtoull(word.c_str(), nullptr, 10);
  if (command == "find") return std::to_string(actor.client.FindDevice(word));
  if (command == "fork") return Fork(word == "linger");
  if (command == "peak") {
    return std::to_string(actor.client.GetUsage(static_cast<int>(number)).peak_bytes);
  }
  if (command == "guarantee") {
    actor.job = actor.client.StartJob({.min = number});
    return actor.job.domain();
  }
  if (command == "exit-while-freeing") ExitWhileFreeing(number);
  if (command == "free") {
    actor.buffers.clear();
  } else if (command == "resolve") {
    actor.buffers.back().Resolve();
  } else if (command == "open-shared") {
    actor.buffers.push_back(membroker::SharedBuffer::Open(actor.client, word).Share());
  } else if (command == "hold") {
    actor.hold = actor.client.HoldReuse();
  } else if (command == "block") {
    if (!actor.heap) actor.heap = membroker::Heap(actor.client);
    actor.block = actor.heap.Allocate(number, nullptr);
  } else if (command == "free-block") {
    actor.heap.Free(actor.block, nullptr);
  } else {
    throw std::invalid_argument("unknown command " + command);
  }
  return "";
}

}  // namespace

int main(int argc, char** argv) {
  actor.client = membroker::Client::Connect({.domain = argc > 1 ? argv[1] : ""});
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream in(line);
    std::string command;
    in >> command;
    try {
      const std::string value = Perform(command, in);
      std::cout << (value.empty() ? "ok" : "ok " + value) << std::endl;
    } catch (const membroker::Error& error) {
      std::cout << "error " << error.code() << " " << error.what() << std::endl;
    }
  }
}
