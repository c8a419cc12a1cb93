#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

#include "common/os/unique_fd.h"

namespace mb::soak {

// One client's row. board.py has the same fields.
struct Row {
  uint64_t counts;  // Zero from just before the client is killed.
  uint64_t held;    // Raised after a grant and lowered before a free, so never above the truth.
  uint64_t grants;
  uint64_t refusals;
  uint64_t verified;  // Bytes.
  uint64_t fullest;   // The highest share of a cap that it has seen in use, in percent.
  uint64_t phase;     // 1 once it has connected, and 2 once it has freed everything.
};

// The soak's own account of who holds what, in a file that all its processes map. The daemon has no
// part in it. A row is its client's to write, and `counts` and `held` change only under the lock.
class Board {
 public:
  // Death releases it.
  class Lock {
   public:
    explicit Lock(const Board& board) : file_(board.file_.get()) { flock(file_, LOCK_EX); }
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() { flock(file_, LOCK_UN); }

   private:
    const int file_;
  };

  explicit Board(const std::string& path) : file_(open(path.c_str(), O_RDWR | O_CLOEXEC)) {
    struct stat about {};
    fstat(file_.get(), &about);
    void* base = mmap(nullptr, about.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
    if (base == MAP_FAILED) throw std::runtime_error("cannot map the board " + path);
    rows_ = {static_cast<Row*>(base), about.st_size / sizeof(Row)};
  }

  Row& row(size_t index) const { return rows_[index]; }

  // What the clients in every `stride`th row from `first` hold. Needs the lock.
  uint64_t Held(size_t first, size_t stride) const {
    uint64_t sum = 0;
    for (size_t index = first; index < rows_.size(); index += stride) {
      if (rows_[index].counts != 0) sum += rows_[index].held;
    }
    return sum;
  }

 private:
  UniqueFd file_;
  std::span<Row> rows_;
};

}  // namespace mb::soak
