#include "client/cli/admin/past_requests.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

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
      return "it can never fit in " + LimitOf(failure);
    case FailureReason::kNoRoom:
      return absl::StrCat(LimitOf(failure), " was short",
                          failure.shortfall ? " by " + FormatBytes(*failure.shortfall) : "");
    case FailureReason::kQueued:
      return "the room was kept for an earlier or more urgent request";
    case FailureReason::kDeadlock:
      return "every holder of the memory that it needed was itself waiting";
    case FailureReason::kFrozen:
      return "its domain was frozen";
    case FailureReason::kSuspended:
      return "it was suspended";
    case FailureReason::kDriver:
      return "the driver was out of memory";
    case FailureReason::kUnhealthy:
      return "the device was unhealthy";
    case FailureReason::kMemberLimit:
      return "it passed a max that the program itself had set";
  }
  return Name(failure.reason);
}

std::string HowLongAgo(const Event& event) {
  if (!event.wall_ns) return "";
  const uint64_t now = std::max(SystemClock().WallNanos(), *event.wall_ns);
  return absl::StrCat(", ", FormatDuration(Duration(now - *event.wall_ns)), " ago");
}

std::string Describe(const Event& event, const FailureInfo& failure) {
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

std::string DescribeWait(const Event& event, const char* verb, const std::string& length) {
  // The records of release 0.1.0 have no cause.
  const std::string why =
      event.wait_cause.empty()
          ? "An operator's `membroker events --ring activity` shows who held the memory meanwhile"
          : "Why: when it asked, " + Printable(event.wait_cause);
  return absl::StrFormat("pid %d in %s %s %s on device %d%s%s.\n%s.\n", event.pid.value_or(0),
                         Quote(event.domain), verb, FormatBytes(event.bytes.value_or(Bytes())),
                         event.device, HowLongAgo(event), length, why);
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

}  // namespace

absl::StatusOr<std::string> DescribeRecordedRefusal(AdminClient& admin,
                                                    const v1::Subject& subject) {
  const auto matches = [&](const Event& event) { return IsAbout(subject, event); };
  MB_ASSIGN_OR_RETURN(const std::optional<Event> latest,
                      FindLatest(admin, v1::RING_KIND_FAILURES, matches));
  return latest && latest->failure ? Describe(*latest, *latest->failure) : "";
}

absl::StatusOr<std::string> DescribeRecordedWaits(AdminClient& admin, const v1::Subject& subject) {
  // A wait's cause is in the record of its beginning, and its length in that of the grant.
  std::map<std::pair<std::optional<ClientId>, DeviceIndex>, Event> without_grant;
  std::optional<Event> longest;
  size_t granted = 0;
  MB_RETURN_IF_ERROR(ForEachRecord(admin, v1::RING_KIND_ACTIVITY, [&](const Event& event) {
    if (!IsAbout(subject, event)) return;
    if (event.kind == EventKind::kWait) without_grant[{event.client, event.device}] = event;
    if (event.kind != EventKind::kGrant) return;
    const auto beginning = without_grant.extract({event.client, event.device});
    if (!event.waited_ns) return;
    ++granted;
    if (longest && event.waited_ns <= longest->waited_ns) return;
    longest = event;
    if (beginning) longest->wait_cause = beginning.mapped().wait_cause;
  }));
  std::string text;
  // A wait for a min, or one that was given up, ends without a grant.
  if (!without_grant.empty()) {
    const Event& latest = std::ranges::max_element(without_grant, {}, [](const auto& entry) {
                            return entry.second.wall_ns;
                          })->second;
    text = DescribeWait(latest, "began to wait for", "");
  }
  if (longest) {
    text +=
        DescribeWait(*longest, "got",
                     ", after waiting " + FormatDuration(Duration(longest->waited_ns.value_or(0))));
  }
  if (granted > 1) {
    text += "That is the longest wait; `membroker events --ring activity` has the others.\n";
  }
  return text;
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
