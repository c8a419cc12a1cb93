#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"

namespace mb::trace {

// What to do if the file has contents already.
enum class IfTaken {
  kReplace,    // Unless CheckReplaceable refuses, or another writer has it open.
  kAddNumber,  // Write to the first free name of "PATH.2", "PATH.3" and so on.
};

// Writes a trace in membroker's format. It numbers blocks from 1 and streams from 0, as they
// appear. Threads: one at a time. Tell it of an allocation after it was made, and of a free before
// another thread can be given the address.
class Writer {
 public:
  // Writes the header. The file is locked against other writers, of any process, until the end.
  static absl::StatusOr<std::unique_ptr<Writer>> Create(const std::string& path,
                                                        IfTaken if_taken = IfTaken::kReplace);

  Writer(UniqueFd file, std::string path) : file_(std::move(file)), path_(std::move(path)) {}
  ~Writer();

  void Allocated(const void* block, uint64_t bytes, const void* stream);
  // Ignores a block that it was not told of, so a recording may start at any time.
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
