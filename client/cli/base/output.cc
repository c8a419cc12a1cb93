#include "client/cli/base/output.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace mb::cli {
namespace {

absl::Status OutputClosed() { return absl::CancelledError("standard output was closed"); }

// In characters, of valid UTF-8.
size_t Width(const std::string& text) {
  return std::count_if(text.begin(), text.end(),
                       [](unsigned char byte) { return (byte & 0xc0U) != 0x80; });
}

}  // namespace

absl::Status Print(const std::string& text) {
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t written = write(STDOUT_FILENO, rest.data(), rest.size());
    if (written >= 0) {
      rest.remove_prefix(written);
    } else if (errno == EPIPE) {
      return OutputClosed();
    } else if (errno == EAGAIN) {
      pollfd output{STDOUT_FILENO, POLLOUT};
      poll(&output, 1, -1);
    } else if (errno != EINTR) {
      return absl::InternalError(ErrnoError(errno, "cannot write to standard output").message());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckOutputOpen() {
  pollfd output{STDOUT_FILENO, 0};
  return poll(&output, 1, 0) > 0 ? OutputClosed() : absl::OkStatus();
}

void Warn(const std::string& message) {
  std::fputs(absl::StrCat("membroker: ", Printable(message), "\n").c_str(), stderr);
}

std::string Plural(uint64_t count, const std::string& noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

Table::Table(std::vector<Column> columns, size_t indent)
    : columns_(std::move(columns)), indent_(indent) {
  std::vector<std::string> titles;
  titles.reserve(columns_.size());
  for (const Column& column : columns_) titles.push_back(column.title);
  Add(std::move(titles));
}

void Table::Add(std::vector<std::string> row) {
  for (size_t i = 0; i < row.size(); ++i) {
    row[i] = Printable(row[i]);
    columns_.at(i).width = std::max(columns_.at(i).width, Width(row[i]));
  }
  rows_.push_back(std::move(row));
}

std::string Table::Take() {
  std::string text;
  for (const std::vector<std::string>& row : std::exchange(rows_, {})) {
    std::string line(indent_, ' ');
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(columns_[i].width - Width(row[i]), ' ');
      const bool right = columns_[i].align == kRight;
      absl::StrAppend(&line, right ? padding : row[i], right ? row[i] : padding, "  ");
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

}  // namespace mb::cli
