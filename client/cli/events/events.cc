// `membroker events`: reads records from the daemon or from a ring file, and prints them or writes
// them as a Perfetto trace.

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/enum_names.h"
#include "client/cli/base/flags.h"
#include "client/cli/base/json.h"
#include "client/cli/base/output.h"
#include "client/cli/base/status_util.h"
#include "client/cli/events/event_filter.h"
#include "client/cli/events/event_printer.h"
#include "client/cli/events/perfetto_trace.h"
#include "client/cli/events/ring_file.h"
#include "client/cli/rpc/admin_client.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::cli {
namespace {

struct Query {
  RingKind ring = RingKind::kFailures;
  std::string device;
  uint64_t since = 0;
  uint64_t sequence = 0;  // Zero unless one record is wanted.
  EventFilter filter;
};

absl::StatusOr<Query> ReadQuery(const EventsFlags& flags) {
  const bool many = flags.since || flags.follow;
  if ((flags.sequence && many) || (flags.bounds && (many || flags.sequence))) {
    return absl::InvalidArgumentError(
        "give only one of --sequence, --bounds, and --since or --follow");
  }
  Query query;
  MB_ASSIGN_OR_RETURN(query.filter, EventFilter::Read(flags));
  if ((flags.sequence || flags.bounds) && (query.filter.any() || flags.trace)) {
    return absl::InvalidArgumentError(
        "--sequence and --bounds take no --domain, --pid, --after, --before or --trace");
  }
  if (flags.trace && (many || flags.json)) {
    return absl::InvalidArgumentError(
        "--trace takes no --follow, --json or --since; choose its span with --after and --before");
  }
  if (flags.follow && flags.before) {
    return absl::InvalidArgumentError("give only one of --follow and --before");
  }
  if (flags.ring) {
    MB_ASSIGN_OR_RETURN(const int ring,
                        ChoiceFlag("--ring", *flags.ring, {"failures", "activity"}));
    query.ring = static_cast<RingKind>(ring);
  }
  if (flags.device) {
    MB_ASSIGN_OR_RETURN(query.device, DeviceFlag("--device", *flags.device));
  }
  if (flags.since) {
    if (!CountFlag("--since", *flags.since).ok() && ParseTimestamp(*flags.since).has_value()) {
      return BadValue("--since", *flags.since, "is a time, not a sequence; use --after");
    }
    MB_ASSIGN_OR_RETURN(query.since, CountFlag("--since", *flags.since));
  }
  if (flags.sequence) {
    MB_ASSIGN_OR_RETURN(query.sequence, CountFlag("--sequence", *flags.sequence, 1));
  }
  return query;
}

template <typename Request>
Request RequestFor(const Query& query) {
  Request request;
  request.set_ring(static_cast<v1::RingKind>(query.ring));
  request.set_device(query.device);
  return request;
}

absl::Status PrintBounds(v1::RingBounds bounds, bool json) {
  bounds.clear_complete_since_ns();  // The output is the same for a daemon and for a file.
  if (json) return Print(ToJson(bounds));
  Table table({{"CAPACITY", Table::kRight}, {"FIRST", Table::kRight}, {"NEXT", Table::kRight}});
  table.Add({absl::StrCat(bounds.capacity()),
             bounds.has_first_available_sequence() ? absl::StrCat(bounds.first_available_sequence())
                                                   : "-",
             absl::StrCat(bounds.next_sequence())});
  return Print(table.Take());
}

absl::Status PrintRecord(RingKind ring, const v1::ReadEventResponse& read, bool json) {
  if (json) return Print(ToJson(read));
  if (!read.has_event()) return Print(EnumName(read.state()) + "\n");
  v1::ReadEventsResponse batch;
  *batch.add_events() = read.event();
  EventPrinter printer(ring, /*json=*/false, /*follow=*/false);
  MB_RETURN_IF_ERROR(printer.Add(batch));
  return printer.Flush();
}

// Calls `read` with an AdminClient::EventSink that prints the records which match `filter`.
template <typename Read>
absl::Status PrintRecords(RingKind ring, const EventFilter& filter, const EventsFlags& flags,
                          Read read) {
  EventPrinter printer(ring, flags.json, flags.follow);
  absl::Status status = read([&](const auto& batch) { return printer.Add(filter.Apply(batch)); });
  status.Update(printer.Flush());
  if (!status.ok() || flags.json || printer.count() != 0) return status;
  return Print(absl::StrCat(filter.any() ? "no matching" : "no", " records in the ", Name(ring),
                            " ring", flags.since ? " from that sequence on\n" : "\n"));
}

absl::Status TraceFile(RingFile& file, const Query& query, const std::string& path) {
  PerfettoTrace trace(query.filter);
  MB_RETURN_IF_ERROR(trace.Open(path));
  MB_RETURN_IF_ERROR(
      file.ReadEvents(0, /*follow=*/false, [&](const auto& batch) { return trace.Add(batch); }));
  if (file.spec().kind == RingKind::kFailures) {
    Warn("this trace has no memory tracks; they come from " +
         RingFileName(RingKind::kActivity, file.spec().device));
  }
  return trace.Finish();
}

absl::Status TraceDaemon(AdminClient& admin, Query query, const EventsFlags& flags) {
  PerfettoTrace trace(query.filter);
  MB_RETURN_IF_ERROR(trace.Open(*flags.trace));
  const std::vector<RingKind> rings =
      flags.ring ? std::vector{query.ring} : std::vector{RingKind::kActivity, RingKind::kFailures};
  const uint64_t taken_ns = SystemClock().WallNanos();
  MB_ASSIGN_OR_RETURN(v1::GetStatusResponse status, admin.PollStatus());
  if (flags.device) MB_RETURN_IF_ERROR(KeepOneDevice(query.device, status));
  for (const v1::DeviceStatus& device : status.devices()) {
    query.device = absl::StrCat(device.device().index());
    for (const RingKind ring : rings) {
      query.ring = ring;
      MB_ASSIGN_OR_RETURN(const v1::RingBounds bounds,
                          admin.GetRingBounds(RequestFor<v1::GetRingBoundsRequest>(query)));
      MB_RETURN_IF_ERROR(admin.ReadEvents(RequestFor<v1::ReadEventsRequest>(query),
                                          [&](const auto& batch) { return trace.Add(batch); }));
      if (ring == RingKind::kActivity) trace.AddStatus(device, taken_ns, bounds.next_sequence());
    }
  }
  return trace.Finish();
}

absl::Status ShowFile(const std::string& path, const Query& query, const EventsFlags& flags) {
  MB_ASSIGN_OR_RETURN(RingFile file, RingFile::Open(path));
  const RingSpec spec = file.spec();
  const bool other_device = flags.device && query.device != absl::StrCat(spec.device) &&
                            !absl::EqualsIgnoreCase(query.device, spec.uuid);
  if (other_device || (flags.ring && query.ring != spec.kind)) {
    return BadValue("--file", path,
                    absl::StrFormat("is the %s ring of device %d; leave out --ring and --device",
                                    Name(spec.kind), spec.device));
  }
  if (flags.trace) return TraceFile(file, query, *flags.trace);
  if (flags.bounds) return PrintBounds(file.Bounds(), flags.json);
  if (flags.sequence) return PrintRecord(spec.kind, file.Read(query.sequence), flags.json);
  return PrintRecords(spec.kind, query.filter, flags, [&](const AdminClient::EventSink& sink) {
    return file.ReadEvents(query.since, flags.follow, sink);
  });
}

}  // namespace

absl::Status ShowEvents(const std::string& socket, const EventsFlags& flags) {
  MB_ASSIGN_OR_RETURN(const Query query, ReadQuery(flags));
  if (flags.file) return ShowFile(*flags.file, query, flags);

  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  if (flags.trace) return TraceDaemon(*admin, query, flags);
  if (flags.bounds) {
    MB_ASSIGN_OR_RETURN(const v1::RingBounds bounds,
                        admin->GetRingBounds(RequestFor<v1::GetRingBoundsRequest>(query)));
    return PrintBounds(bounds, flags.json);
  }
  if (flags.sequence) {
    auto request = RequestFor<v1::ReadEventRequest>(query);
    request.set_sequence(query.sequence);
    MB_ASSIGN_OR_RETURN(const v1::ReadEventResponse read, admin->ReadEvent(request));
    return PrintRecord(query.ring, read, flags.json);
  }
  auto request = RequestFor<v1::ReadEventsRequest>(query);
  request.set_since(query.since);
  request.set_follow(flags.follow);
  return PrintRecords(query.ring, query.filter, flags, [&](const AdminClient::EventSink& sink) {
    return admin->ReadEvents(request, sink);
  });
}

}  // namespace mb::cli
