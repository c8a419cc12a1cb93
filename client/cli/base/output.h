#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace mb::cli {

// Writes to standard output, unbuffered. Cancelled if its reader has gone, which is no failure.
absl::Status Print(const std::string& text);

// Cancelled if standard output is a pipe whose reader has gone.
absl::Status CheckOutputOpen();

// Writes one line to standard error, under the program's name.
void Warn(const std::string& message);

// "1 client", "2 clients".
std::string Plural(uint64_t count, const std::string& noun);

// Aligned columns. Every cell is made printable, so it may hold anybody's text.
class Table {
 public:
  enum Align { kLeft, kRight };
  struct Column {
    std::string title;
    Align align = kLeft;
    size_t width = 0;  // The least; it grows to fit.
  };

  explicit Table(std::vector<Column> columns, size_t indent = 0);

  // One cell a column.
  void Add(std::vector<std::string> row);

  // The rows added since the last call, under the titles if this is the first.
  std::string Take();

 private:
  std::vector<Column> columns_;
  size_t indent_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace mb::cli
