#include "client/trace/writer.h"

#include <fcntl.h>

#include <cerrno>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace mb::trace {
namespace {

constexpr size_t kBuffered = 64 << 10;

}  // namespace

absl::StatusOr<std::unique_ptr<Writer>> Writer::Create(const std::string& path) {
  UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file) return ErrnoError(errno, "cannot create the trace " + Quote(path));
  auto writer = std::make_unique<Writer>(std::move(file), path);
  MB_RETURN_IF_ERROR(writer->Flush());
  return writer;
}

void Writer::Allocated(const void* block, uint64_t bytes, const void* stream) {
  if (block != nullptr) AddRow("alloc", live_[block] = {++last_id_, bytes, stream}, stream);
}

void Writer::Freed(const void* block, const void* stream) {
  if (const auto entry = live_.extract(block)) AddRow("free", entry.mapped(), stream);
}

void Writer::Freed(const void* block) {
  if (const auto found = live_.find(block); found != live_.end()) {
    Freed(block, found->second.stream);
  }
}

void Writer::AddRow(const char* op, const Block& block, const void* stream) {
  const uint64_t number = streams_.try_emplace(stream, streams_.size()).first->second;
  absl::StrAppend(&rows_, op, ",", block.id, ",", block.bytes, ",", number, "\n");
  if (rows_.size() >= kBuffered) Flush().IgnoreError();
}

absl::Status Writer::Flush() {
  for (std::string_view rest = rows_; status_.ok() && !rest.empty();) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(file_.get(), rest.data(), rest.size()));
    if (written < 0) {
      status_ = ErrnoError(errno, "cannot write the trace " + Quote(path_));
    } else {
      rest.remove_prefix(written);
    }
  }
  rows_.clear();
  return status_;
}

}  // namespace mb::trace
