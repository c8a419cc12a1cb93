#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "client/stream/timeline.h"
#include "client/trace/writer.h"

namespace mb::heap {

// The trace that a heap is writing. Its rows reach the file when it ends or the process exits.
// Threads: any.
class Recording {
 public:
  static absl::StatusOr<std::shared_ptr<Recording>> Start(const std::string& path,
                                                          trace::IfTaken if_taken);
  // The file that $MEMBROKER_TRACE names for this process, if any.
  static std::optional<std::string> PathFromEnvironment();

  explicit Recording(std::unique_ptr<trace::Writer> writer) : writer_(std::move(writer)) {}

  void Allocated(const void* block, uint64_t bytes, stream::Stream stream);
  void Freed(const void* block, std::optional<stream::Stream> stream);
  // Returns the first error that any write has met.
  absl::Status Flush();
  // The same where nobody can be told but stderr.
  void FlushOrWarn();

 private:
  std::mutex mutex_;
  const std::unique_ptr<trace::Writer> writer_;
};

}  // namespace mb::heap
