#pragma once

#include <string>
#include <string_view>

#include "daemon/core/model/journal_state.h"

// Converts between the core's journal records and their stored form: a `Record` of journal.proto,
// preceded by its length as a varint.
namespace mb::state {

// Appends to `out`.
void EncodeRecord(const core::Record& record, std::string& out);

// Applies the records in `bytes`, which may be anything, and skips the fields and the kinds of
// record that a later version has added. Returns false if they are not all whole records, and
// `saved` is then of no use.
bool DecodeRecords(std::string_view bytes, core::JournalState& saved);

}  // namespace mb::state
