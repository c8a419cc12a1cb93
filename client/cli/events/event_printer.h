#pragma once

#include "client/cli/base/output.h"
#include "membroker/v1/admin.pb.h"
#include "proto/convert.h"

namespace mb::cli {

// Prints one ring's records as a table or as JSON lines, and what was lost on standard error.
class EventPrinter {
 public:
  // With `follow`, every batch is printed as it comes; a table otherwise waits to size its columns.
  EventPrinter(RingKind ring, bool json, bool follow);

  absl::Status Add(const v1::ReadEventsResponse& batch);
  // Prints what Add() held back.
  absl::Status Flush();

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
