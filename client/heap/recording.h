#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "client/stream/stream_backend.h"
#include "client/trace/writer.h"

namespace mb::heap {

// Writes a heap's allocations and frees to a trace file, which `membroker replay` reads. Rows are
// buffered; the file is complete after Flush, which also runs when the process exits.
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
  // Flush for callers that cannot return an error: it prints the error on stderr.
  void FlushOrWarn();

 private:
  std::mutex mutex_;
  const std::unique_ptr<trace::Writer> writer_;
};

}  // namespace mb::heap
