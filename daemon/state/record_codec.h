#pragma once

#include <string>
#include <string_view>

#include "daemon/core/saved.h"

// The core's records as bytes. A record is the index of its type and then its fields. Numbers are
// LEB128, and a text or a list starts with its length.
namespace mb::state {

void EncodeRecord(const core::Record& record, std::string& out);

// Applies the records in `bytes`, which may be anything. Returns false if they are not all whole
// records, and `saved` is then of no use.
bool DecodeRecords(std::string_view bytes, core::Saved& saved);

}  // namespace mb::state
