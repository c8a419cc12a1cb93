#pragma once

#include <string_view>

#include "daemon/core/model/journal_state.h"

// Reads the records of journal format 1, so that a daemon can take over from release 0.1.0. A
// record is the number of its type and then its fields in a fixed order. Numbers are LEB128, and a
// text or a list starts with its length.
namespace mb::state {

// Works as DecodeRecords() of record_codec.h. Fields that format 1 lacks keep their defaults.
bool DecodeRecordsV1(std::string_view bytes, core::JournalState& saved);

}  // namespace mb::state
