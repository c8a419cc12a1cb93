#include "client/heap/recording.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/stream/process_lifetime.h"
#include "common/base/status_macros.h"

namespace mb::heap {
namespace {

// Flushes, at exit, the recordings of heaps that are never destroyed.
struct OpenRecordings {
  static OpenRecordings& Get() {
    static auto* const all = [] {
      auto* made = new OpenRecordings;
      std::atexit([] { Get().Flush(); });
      return made;
    }();
    return *all;
  }

  void Add(std::weak_ptr<Recording> recording) {
    const std::lock_guard lock(mutex);
    std::erase_if(recordings, [](const std::weak_ptr<Recording>& old) { return old.expired(); });
    recordings.push_back(std::move(recording));
  }

  void Flush() {
    if (fork_detector.inherited()) return;
    const std::lock_guard lock(mutex);
    for (const std::weak_ptr<Recording>& weak : recordings) {
      if (const std::shared_ptr<Recording> recording = weak.lock()) recording->FlushOrWarn();
    }
  }

  const stream::ForkDetector fork_detector;
  std::mutex mutex;
  std::vector<std::weak_ptr<Recording>> recordings;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Recording>> Recording::Start(const std::string& path,
                                                            trace::IfTaken if_taken) {
  MB_ASSIGN_OR_RETURN(std::unique_ptr<trace::Writer> writer, trace::Writer::Create(path, if_taken));
  auto recording = std::make_shared<Recording>(std::move(writer));
  OpenRecordings::Get().Add(recording);
  return recording;
}

std::optional<std::string> Recording::PathFromEnvironment() {
  const char* pattern = secure_getenv("MEMBROKER_TRACE");
  if (pattern == nullptr || *pattern == '\0') return std::nullopt;
  return absl::StrReplaceAll(pattern, {{"%p", absl::StrCat(getpid())}});
}

void Recording::Allocated(const void* block, uint64_t bytes, stream::Stream stream) {
  const std::lock_guard lock(mutex_);
  writer_->Allocated(block, bytes, stream);
}

void Recording::Freed(const void* block, std::optional<stream::Stream> stream) {
  const std::lock_guard lock(mutex_);
  if (stream) return writer_->Freed(block, *stream);
  writer_->Freed(block);
}

absl::Status Recording::Flush() {
  const std::lock_guard lock(mutex_);
  return writer_->Flush();
}

void Recording::FlushOrWarn() {
  if (const absl::Status status = Flush(); !status.ok()) {
    std::fprintf(stderr, "membroker: a heap's trace is incomplete: %s\n",
                 std::string(status.message()).c_str());
  }
}

}  // namespace mb::heap
