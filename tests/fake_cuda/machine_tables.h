#pragma once

#include <pthread.h>

#include <atomic>
#include <cerrno>
#include <stdexcept>

#include "tests/fake_cuda/machine.h"

namespace mb::fake_cuda {

inline constexpr size_t kMostDevices = 16;
inline constexpr size_t kMostFunctions = 128;

// A list that can live in shared memory, and is empty when its bytes are zero.
template <typename Row, size_t kCapacity>
struct Table {
  std::atomic<size_t> size;
  std::array<Row, kCapacity> rows;

  Row* begin() { return rows.data(); }
  Row* end() { return rows.data() + size; }
  // The row may hold the values of one that was removed.
  Row& Add() {
    if (size == kCapacity) throw std::length_error("a table of the stand-in driver is full");
    return rows[size++];
  }
  void Remove(size_t index) { rows[index] = rows[--size]; }
};

struct Machine::Tables {
  struct Process {
    pid_t pid;
    bool alive;
    std::array<bool, kMostDevices> has_context;
    bool finds_mps;
    std::array<std::atomic<uint64_t>, kMostFunctions> calls;
    std::optional<int> failed;  // The function that a fault has lately hit.
  };
  // One process's claim on an allocation.
  struct Hold {
    Allocation allocation;
    size_t process;
    bool owner;
    // Exactly one hold of each allocation counts towards the device's use.
    bool counted;
  };
  // In place of a process, for an allocation that only descriptors keep.
  static constexpr size_t kDescriptors = SIZE_MAX;
  struct PlannedFault {
    pid_t pid;
    int function;
    Fault fault;
  };

  pthread_mutex_t mutex;
  Bytes context_size;
  uint64_t last_id;
  Table<Bytes, kMostDevices> devices;
  std::array<std::atomic<DeviceState>, kMostDevices> states;
  Table<std::array<char, 64>, kMostFunctions> functions;
  Table<PlannedFault, 256> faults;
  // Rows are never reused. The process of row N locks byte N of the file.
  Table<Process, 8192> processes;
  Table<Hold, 65536> holds;
  std::array<Hardware, kMostDevices> hardware;
};

// Tests kill processes at any moment, so the mutex is robust.
class Machine::Lock {
 public:
  explicit Lock(Tables* tables) : mutex_(&tables->mutex) {
    if (pthread_mutex_lock(mutex_) == EOWNERDEAD) pthread_mutex_consistent(mutex_);
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() { pthread_mutex_unlock(mutex_); }

 private:
  pthread_mutex_t* mutex_;
};

}  // namespace mb::fake_cuda
