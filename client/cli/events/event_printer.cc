#include "client/cli/events/event_printer.h"

#include <array>
#include <ctime>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/cli/base/json.h"
#include "client/cli/base/refusal_words.h"

namespace mb::cli {
namespace {

constexpr uint64_t kMaxBufferedRows = 65'536;

// With `follow`, the first row is printed before the widest is known, so the columns start with
// typical widths.
std::vector<Table::Column> EventColumns(RingKind ring, bool follow) {
  std::vector<Table::Column> columns = {{"SEQ", Table::kRight, 5},
                                        {"TIME", Table::kLeft, 8},
                                        {"DEV", Table::kRight},
                                        {"PID", Table::kRight, 7},
                                        {"DOMAIN", Table::kLeft, 10}};
  if (ring == RingKind::kFailures) {
    columns.insert(columns.end(), {{"ASKED", Table::kRight, 9},
                                   {"TRY", Table::kRight},
                                   {"CALLBACK", Table::kLeft, 14},
                                   {"WHY"}});
  } else {
    columns.insert(columns.end(), {{"EVENT", Table::kLeft, 8},
                                   {"SIZE", Table::kRight, 10},
                                   {"HELD", Table::kRight, 10},
                                   {"NOTES"}});
  }
  if (!follow) {
    for (Table::Column& column : columns) column.width = 0;
  }
  return columns;
}

// Local time, with the date unless it is today's.
std::string TimeOf(const Event& event) {
  if (!event.wall_ns) return "-";
  const auto then = static_cast<time_t>(*event.wall_ns / 1'000'000'000);
  const time_t now = std::time(nullptr);
  std::tm parts{};
  std::tm today{};
  localtime_r(&then, &parts);
  localtime_r(&now, &today);
  const bool recent = parts.tm_year == today.tm_year && parts.tm_yday == today.tm_yday;
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), recent ? "%T" : "%F %T", &parts)};
}

std::string SizeOf(const std::optional<Bytes>& size) { return size ? FormatBytes(*size) : "-"; }

std::string EventNotes(const Event& event) {
  if (event.actor_pid && event.actor_uid) {
    return absl::StrCat("by pid ", *event.actor_pid, ", uid ", *event.actor_uid);
  }
  if (event.waited_ns) {
    return absl::StrCat("waited ", FormatDuration(Duration(*event.waited_ns)),
                        event.wait_cause.empty() ? "" : ": ", event.wait_cause);
  }
  if (!event.wait_cause.empty()) return event.wait_cause;
  if (event.duration_ns) return "took " + FormatDuration(Duration(*event.duration_ns));
  if (event.kind == EventKind::kAnswer && !event.bytes) return "stayed silent";
  if (event.kind >= EventKind::kBufferSeal && event.kind <= EventKind::kBufferEviction &&
      event.charge) {
    return absl::StrCat("buffer ", Raw(*event.charge));
  }
  return event.failure ? BriefCause(*event.failure, event.domain) : "";
}

std::vector<std::string> EventRow(RingKind ring, const Event& event) {
  std::vector<std::string> row = {
      absl::StrCat(event.sequence), TimeOf(event), absl::StrCat(event.device),
      event.pid ? absl::StrCat(*event.pid) : "-", event.domain.empty() ? "-" : event.domain};
  if (ring != RingKind::kFailures) {
    row.insert(row.end(), {absl::StrReplaceAll(Name(event.kind), {{"_", " "}}), SizeOf(event.bytes),
                           SizeOf(event.held), EventNotes(event)});
  } else if (const std::optional<FailureInfo>& failure = event.failure) {
    row.insert(row.end(), {FormatBytes(failure->requested), absl::StrCat(failure->callback_attempt),
                           event.action ? BriefAnswer(*event.action) : "-",
                           BriefCause(*failure, event.domain)});
  }
  return row;
}

}  // namespace

EventPrinter::EventPrinter(RingKind ring, bool json, bool follow)
    : ring_(ring), json_(json), follow_(follow), table_(EventColumns(ring, follow)) {}

absl::Status EventPrinter::Add(const v1::ReadEventsResponse& batch) {
  if (batch.lost() != 0) {
    Warn(absl::StrCat("lost ", Plural(batch.lost(), "record"), ", overwritten before being read"));
  }
  if (batch.events().empty()) return CheckOutputOpen();
  count_ += batch.events_size();
  if (json_) {
    std::string lines;
    for (const v1::Event& event : batch.events()) lines += ToJson(event);
    return Print(lines);
  }
  for (const v1::Event& event : batch.events()) table_.Add(EventRow(ring_, FromWire(event)));
  buffered_rows_ += batch.events_size();
  return follow_ || buffered_rows_ >= kMaxBufferedRows ? Flush() : absl::OkStatus();
}

absl::Status EventPrinter::Flush() {
  if (buffered_rows_ == 0) return absl::OkStatus();
  buffered_rows_ = 0;
  return Print(table_.Take());
}

}  // namespace mb::cli
