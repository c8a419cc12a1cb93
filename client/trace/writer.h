#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"

// Writes allocation traces, the files that `membroker replay` reads.
namespace mb::trace {

// What Writer::Create does if the trace file has contents already.
enum class IfTaken {
  kReplace,    // Unless CheckReplaceable refuses, or another writer has it open.
  kAddNumber,  // Write to the first free name of "PATH.2", "PATH.3" and so on.
};

// Records allocations and frees in a CSV file that `membroker replay` can read. It numbers blocks
// from 1 and streams from 0, in the order in which they appear.
// Threads: one at a time. Call Allocated() after the allocation, and Freed() before another thread
// can be given the same address.
class Writer {
 public:
  // Creates the file and writes its header. The file stays locked against other writers, of any
  // process, until the Writer is destroyed.
  static absl::StatusOr<std::unique_ptr<Writer>> Create(const std::string& path,
                                                        IfTaken if_taken = IfTaken::kReplace);

  Writer(UniqueFd file, std::string path) : file_(std::move(file)), path_(std::move(path)) {}
  ~Writer();

  void Allocated(const void* block, uint64_t bytes, const void* stream);
  // Ignores a block that Allocated() has not seen, so a recording may start at any time.
  void Freed(const void* block, const void* stream);
  // The same, on the stream that the block was allocated for.
  void Freed(const void* block);

  // Writes the rows that are buffered, and returns the first error that any write has met. Nothing
  // is written after an error.
  absl::Status Flush();

 private:
  struct Block {
    uint64_t id = 0;
    uint64_t bytes = 0;
    const void* stream = nullptr;
  };

  void AddRow(const char* op, const Block& block, const void* stream);

  const UniqueFd file_;
  const std::string path_;
  std::string rows_ = "op,id,bytes,stream\n";
  absl::Status status_;
  uint64_t last_id_ = 0;
  std::unordered_map<const void*, Block> live_;
  std::unordered_map<const void*, uint64_t> streams_;
};

}  // namespace mb::trace
