#pragma once

#include <functional>
#include <memory>

namespace mb::connection {

// A serial executor: it runs tasks one at a time and in order, on threads that the whole process
// shares. A task may block, since other strands then get another thread. No task starts once the
// process is exiting.
// Ownership: a cheap handle; copies share the queue, and posted tasks outlive it.
// Threads: any.
class Strand {
 public:
  Strand();

  // Never blocks.
  void Post(std::function<void()> task) const;

  // Starts the first shared thread, so that the first Post need not.
  static void Prepare();

 private:
  struct Queue;
  class ThreadPool;

  std::shared_ptr<Queue> queue_;
};

}  // namespace mb::connection
