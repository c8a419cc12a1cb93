#pragma once

#include <csv.h>

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace mb::trace {

// Reads a CSV file one row at a time, with libcsv, and keeps track of line numbers for error
// messages.
// Ownership: borrows the file.
// Threads: one at a time.
class CsvReader {
 public:
  explicit CsvReader(std::FILE* file);
  CsvReader(const CsvReader&) = delete;
  CsvReader& operator=(const CsvReader&) = delete;
  ~CsvReader();

  // Moves to the next row that has any text. Returns false at the end of the file. After an error,
  // line() tells where it is.
  absl::StatusOr<bool> Next();

  // Until this call, each row is split at whichever of comma, semicolon and tab it has most of.
  // From then on, all are split as the present row was.
  void KeepDelimiter() { delimiter_kept_ = true; }

  // The present row's fields, without the spaces around them, and without empty fields at the end.
  // A line that starts with '#' may be a comment, so its row ends with the line even if a quote is
  // open. Before KeepDelimiter(), such a line is a single field.
  const std::vector<std::string>& fields() const { return fields_; }
  // The line on which the present row starts, counted from 1.
  uint64_t line() const { return row_line_; }

 private:
  absl::StatusOr<bool> ReadLine();
  absl::StatusOr<bool> ReadRow();

  std::FILE* file_;
  csv_parser parser_{};
  bool delimiter_kept_ = false;
  std::string text_;
  uint64_t lines_ = 0;
  uint64_t row_line_ = 0;
  size_t row_size_ = 0;
  bool row_ended_ = false;
  std::vector<std::string> fields_;
};

}  // namespace mb::trace
