#pragma once

#include "client/cli/base/output.h"
#include "membroker/v1/admin.pb.h"
#include "proto/convert.h"

namespace mb::cli {

// Prints the records of one event ring for `membroker events`, as a table or as JSON lines. It
// warns on standard error of records that were overwritten before they were read.
class EventPrinter {
 public:
  // With `follow`, every batch is printed as it comes. Without it, a table's rows are buffered, so
  // that the columns can be sized to fit them.
  EventPrinter(RingKind ring, bool json, bool follow);

  absl::Status Add(const v1::ReadEventsResponse& batch);
  // Prints the rows that Add() has buffered.
  absl::Status Flush();

  // The number of records added so far.
  uint64_t count() const { return count_; }

 private:
  RingKind ring_;
  bool json_;
  bool follow_;
  Table table_;
  uint64_t count_ = 0;
  uint64_t buffered_rows_ = 0;
};

}  // namespace mb::cli
