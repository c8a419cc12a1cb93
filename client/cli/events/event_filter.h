#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/cli/base/commands.h"
#include "membroker/v1/admin.pb.h"
#include "proto/convert.h"

// The options --domain, --pid, --after and --before of `membroker events`.
namespace mb::cli {

// Parses a point in time into nanoseconds since the Unix epoch. It accepts `10m` (that long ago),
// `14:30` (the latest such local time), `2026-03-01 14:30:05`, RFC 3339 and `@SECONDS`.
std::optional<uint64_t> ParseTimestamp(const std::string& text);

// Selects the records that `membroker events` shows. A record must meet every condition.
struct EventFilter {
  static constexpr uint64_t kNoEnd = std::numeric_limits<uint64_t>::max();

  static absl::StatusOr<EventFilter> Read(const EventsFlags& flags);

  // Whether any condition is set.
  bool any() const { return !domain.empty() || pid || after_ns != 0 || before_ns != kNoEnd; }
  bool CoversDomain(const std::string& name) const;
  bool Matches(const v1::Event& event) const;
  // `batch` with only the records that match.
  v1::ReadEventsResponse Apply(const v1::ReadEventsResponse& batch) const;

  std::string domain;  // Also matches its descendants. Empty matches every domain.
  std::optional<uint64_t> pid;
  uint64_t after_ns = 0;  // Wall time. The range is [after_ns, before_ns).
  uint64_t before_ns = kNoEnd;
};

}  // namespace mb::cli
