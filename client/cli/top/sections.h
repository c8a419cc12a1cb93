#pragma once

#include <functional>
#include <string>
#include <vector>

#include "client/cli/top/snapshot_poller.h"
#include "client/cli/top/text_layout.h"

// The tables of `membroker top`. Each borrows the reading that it is made from.
namespace mb::cli::top {

struct Section {
  char key = 0;  // Gives it the whole screen.
  std::vector<Column> columns;
  size_t size = 0;
  // Rows are made on demand, since a screen shows few of what may be very many.
  std::function<Row(size_t index)> row;
  // The rows to show, in order, if there is room for only `count`. By default, the first.
  std::function<std::vector<size_t>(size_t count)> pick_rows;
};

// `chosen` is the place in the reading of the device to mark, or past its end for none.
Section DeviceSection(const Snapshot& snapshot, size_t chosen);
Section DomainSection(const v1::DeviceStatus& device);
Section ClientSection(const v1::DeviceStatus& device);
// These two are of every device, so that trouble is never out of sight.
Section WaiterSection(const Snapshot& snapshot);
Section FailureSection(const Snapshot& snapshot);

}  // namespace mb::cli::top
