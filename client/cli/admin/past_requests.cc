#include "client/cli/admin/past_requests.h"

#include <algorithm>
#include <map>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/clock.h"
#include "common/base/job_name.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "proto/convert.h"

namespace mb::cli {
namespace {

bool IsAbout(const v1::Subject& subject, const Event& event) {
  if (subject.has_pid()) return event.pid == subject.pid();
  return !subject.has_domain() || IsWithinDomain(event.domain, subject.domain());
}

std::string LimitOf(const FailureInfo& failure) {
  const std::string size = failure.limit ? FormatBytes(*failure.limit) + " " : "";
  if (!failure.allocation_domain) return absl::StrCat("the ", size, "capacity of the device");
  return absl::StrCat("the ", size, "max of ", Quote(failure.allocation_domain->name));
}

std::string CauseOf(const FailureInfo& failure) {
  switch (failure.reason) {
    case FailureReason::kNeverFits:
      return absl::StrCat(Describe(failure.reason), " in ", LimitOf(failure));
    case FailureReason::kNoRoom:
      return absl::StrCat(LimitOf(failure), " was short",
                          failure.shortfall ? " by " + FormatBytes(*failure.shortfall) : "");
    default:
      return Describe(failure.reason);
  }
}

std::string AgeOf(uint64_t wall_ns) {
  return FormatDuration(Duration(std::max(SystemClock().WallNanos(), wall_ns) - wall_ns));
}

std::string HowLongAgo(const Event& event) {
  return event.wall_ns ? absl::StrCat(", ", AgeOf(*event.wall_ns), " ago") : "";
}

std::string DescribeRefusal(const Event& event, const FailureInfo& failure) {
  std::string text =
      absl::StrFormat("pid %d in %s was refused %s on device %d", event.pid.value_or(0),
                      Quote(event.domain), FormatBytes(failure.requested), event.device);
  absl::StrAppend(&text, HowLongAgo(event));
  if (const Duration waited(event.waited_ns.value_or(0)); waited >= std::chrono::milliseconds(1)) {
    absl::StrAppend(&text, ", after waiting ", FormatDuration(waited));
  }
  return absl::StrCat(text, ".\nWhy: ", CauseOf(failure),
                      ".\nThe daemon no longer knows who held the memory then; `membroker events "
                      "--ring activity` may show it.\n");
}

// `event` is the record of a wait's end.
std::string DescribeWait(const Event& event) {
  const char* outcome = event.kind == EventKind::kGrant   ? "got"
                        : event.kind == EventKind::kAdmit ? "got room for"
                                                          : "stopped asking for";
  // The records of release 0.1.0 have no cause.
  const std::string why =
      event.wait_cause.empty()
          ? "An operator's `membroker events --ring activity` shows who held the memory meanwhile"
          : "Why: " + Printable(event.wait_cause);
  return absl::StrFormat(
      "pid %d in %s %s %s on device %d%s, after waiting %s.\n%s.\n", event.pid.value_or(0),
      Quote(event.domain), outcome, FormatBytes(event.bytes.value_or(Bytes())), event.device,
      HowLongAgo(event), FormatDuration(Duration(event.waited_ns.value_or(0))), why);
}

absl::Status ForEachRecord(AdminClient& admin, v1::RingKind ring,
                           absl::FunctionRef<void(const Event&)> visit) {
  v1::ReadEventsRequest request;
  request.set_ring(ring);
  return admin.ReadEvents(request, [&](const v1::ReadEventsResponse& batch) {
    for (const v1::Event& wire : batch.events()) visit(FromWire(wire));
    return absl::OkStatus();
  });
}

absl::StatusOr<std::optional<Event>> FindLatest(AdminClient& admin, v1::RingKind ring,
                                                absl::FunctionRef<bool(const Event&)> matches) {
  std::optional<Event> latest;
  MB_RETURN_IF_ERROR(ForEachRecord(admin, ring, [&](const Event& event) {
    if (matches(event) && (!latest || event.wall_ns >= latest->wall_ns)) latest = event;
  }));
  return latest;
}

// The lines for the longest wait of each outcome, among those that ended after `after_ns`.
absl::StatusOr<std::string> DescribeWaits(AdminClient& admin, const v1::Subject& subject,
                                          std::optional<uint64_t> after_ns) {
  std::map<EventKind, Event> longest;
  size_t waits = 0;
  Duration total{};
  MB_RETURN_IF_ERROR(ForEachRecord(admin, v1::RING_KIND_ACTIVITY, [&](const Event& event) {
    if (!event.waited_ns || !IsAbout(subject, event) || event.wall_ns <= after_ns) return;
    ++waits;
    total += Duration(*event.waited_ns);
    if (event.waited_ns > longest[event.kind].waited_ns) longest[event.kind] = event;
  }));
  std::string text;
  for (const auto& [kind, event] : longest) text += DescribeWait(event);
  if (waits > longest.size()) {
    absl::StrAppendFormat(
        &text, "In all, %d waits took %s; `membroker events --ring activity` has them.\n", waits,
        FormatDuration(total));
  }
  return text;
}

}  // namespace

absl::StatusOr<std::string> DescribePast(AdminClient& admin, const v1::Subject& subject,
                                         std::string refusal) {
  const auto matches = [&](const Event& event) { return IsAbout(subject, event); };
  MB_ASSIGN_OR_RETURN(const std::optional<Event> latest,
                      FindLatest(admin, v1::RING_KIND_FAILURES, matches));
  if (refusal.empty() && latest && latest->failure)
    refusal = DescribeRefusal(*latest, *latest->failure);
  MB_ASSIGN_OR_RETURN(const std::string waits,
                      DescribeWaits(admin, subject, latest ? latest->wall_ns : std::nullopt));
  return absl::StrCat(waits, waits.empty() || refusal.empty() ? "" : "\n", refusal);
}

absl::StatusOr<std::string> DescribeReachOfRecords(AdminClient& admin) {
  MB_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, admin.PollStatus());
  uint64_t since_ns = 0;
  for (const v1::DeviceStatus& device : status.devices()) {
    v1::GetRingBoundsRequest request;
    request.set_ring(v1::RING_KIND_ACTIVITY);
    request.set_device(absl::StrCat(device.device().index()));
    MB_ASSIGN_OR_RETURN(const v1::RingBounds bounds, admin.GetRingBounds(request));
    since_ns = std::max(since_ns, bounds.complete_since_ns());
  }
  if (since_ns == 0) return "";
  return absl::StrCat("the records of waits go back only ", AgeOf(since_ns),
                      ", and a larger activity_ring in [daemon] would keep more");
}

absl::StatusOr<std::string> FindRecordedJob(AdminClient& admin, const std::string& short_name) {
  const auto matches = [&](const Event& event) { return IsNameOfJob(short_name, event.domain); };
  for (const v1::RingKind ring : {v1::RING_KIND_FAILURES, v1::RING_KIND_ACTIVITY}) {
    MB_ASSIGN_OR_RETURN(const std::optional<Event> latest, FindLatest(admin, ring, matches));
    if (latest) return latest->domain;
  }
  return "";
}

}  // namespace mb::cli
