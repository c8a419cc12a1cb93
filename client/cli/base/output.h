#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

// Writing to standard output and standard error, and laying out text tables.
namespace mb::cli {

// Writes to standard output, unbuffered. Returns Cancelled if the reader of a pipe has gone, as
// with `| head`. The program then exits with 0.
absl::Status Print(const std::string& text);

// Cancelled if standard output is a pipe whose reader has gone.
absl::Status CheckOutputOpen();

// Writes one line to standard error, under the program's name.
void Warn(const std::string& message);

// "1 client", "2 clients".
std::string Plural(uint64_t count, const std::string& noun);

// A text table with aligned columns. Control characters in a cell are escaped, so a cell may hold
// untrusted text.
class Table {
 public:
  enum Align { kLeft, kRight };
  struct Column {
    std::string title;
    Align align = kLeft;
    size_t width = 0;  // The minimum. The column grows to fit its cells.
  };

  explicit Table(std::vector<Column> columns, size_t indent = 0);

  // Adds a row, which has one cell for each column.
  void Add(std::vector<std::string> row);

  // Returns the text of the rows added since the last call. The first call includes the titles.
  std::string Take();

 private:
  std::vector<Column> columns_;
  size_t indent_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace mb::cli
