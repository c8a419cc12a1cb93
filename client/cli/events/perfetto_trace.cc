#include "client/cli/events/perfetto_trace.h"

#include <algorithm>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/base/enum_names.h"
#include "client/cli/base/json.h"
#include "client/cli/base/output.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::cli {
namespace {

// No domain's name has a space.
constexpr const char* kWholeDevice = "all domains";

// The format attaches counters to processes, so each device gets a fake pid above Linux's highest.
uint32_t PidOfDevice(DeviceIndex device) { return 5'000'000 + device; }

// Whole microseconds, since a reader's doubles have no room for a fraction beside the time since
// 1970.
uint64_t Micros(uint64_t ns) { return ns / 1000; }

// The bytes that were held just before `event`, given that `after` were held just after it.
uint64_t HeldBefore(const v1::Event& event, uint64_t after) {
  if (event.kind() == v1::EVENT_KIND_GRANT) return (Bytes(after) - Bytes(event.bytes())).count();
  const bool fell = event.kind() == v1::EVENT_KIND_FREE || event.kind() == v1::EVENT_KIND_DEATH;
  return (Bytes(after) + Bytes(fell ? event.bytes() : 0)).count();
}

}  // namespace

absl::Status PerfettoTrace::Open(const std::string& path) {
  path_ = path;
  text_ = R"({"displayTimeUnit":"ms","traceEvents":[)";
  return file_.Open(path);
}

absl::Status PerfettoTrace::Add(const v1::ReadEventsResponse& batch) {
  for (const v1::Event& event : batch.events()) {
    if (!event.has_wall_ns()) continue;
    // A failure's record may be written a second late, so its figure is not used.
    if (!event.has_failure()) AddCounters(event);
    if (filter_.Matches(event)) AddInstantEvent(event);
  }
  return Flush();
}

PerfettoTrace::Timeline& PerfettoTrace::TimelineOf(DeviceIndex device, uint64_t first_ns) {
  const Timeline fresh{device, std::max(first_ns, filter_.after_ns), first_ns};
  return timelines_.try_emplace(device, fresh).first->second;
}

void PerfettoTrace::AddCounters(const v1::Event& event) {
  Timeline& timeline = TimelineOf(event.device(), event.wall_ns());
  timeline.now_ns = std::max(timeline.now_ns, event.wall_ns());  // The wall clock may be set back.
  if (timeline.next_sequence == 0) {
    timeline.has_first_record = event.sequence() == 1;
  } else if (event.sequence() > timeline.next_sequence) {
    missing_records_ += event.sequence() - timeline.next_sequence;
    timeline.no_gaps = false;
  }
  timeline.next_sequence = event.sequence() + 1;
  if (!event.has_held_bytes()) return;

  const auto set = [&](const std::string& name, uint64_t value) {
    const uint64_t earlier = timeline.has_first_record ? 0 : HeldBefore(event, value);
    SetCounter(timeline, name, value, timeline.no_gaps ? std::optional(earlier) : std::nullopt);
  };
  const std::string& domain = event.domain();
  set(domain, event.held_bytes());
  size_t end = 0;
  for (const uint64_t held : event.enclosing_held_bytes()) {
    set(end == 0 ? kWholeDevice : domain.substr(0, end), held);
    end = domain.find('/', end + 1);
    if (end == std::string::npos) break;
  }
}

void PerfettoTrace::AddStatus(const v1::DeviceStatus& status, uint64_t taken_ns, uint64_t next) {
  Timeline& timeline = TimelineOf(status.device().index(), taken_ns);
  if (timeline.next_sequence != 0 && timeline.next_sequence < next) {
    missing_records_ += next - timeline.next_sequence;
    timeline.no_gaps = false;
  }
  timeline.now_ns = std::max(timeline.now_ns, taken_ns);
  std::map<std::string, uint64_t> held_by_track = {{kWholeDevice, status.held_bytes()}};
  for (const v1::DomainStatus& domain : status.domains()) {
    held_by_track[domain.name()] = domain.held_bytes();
    if (filter_.CoversDomain(domain.name()))
      timeline.tracks[domain.name()].permanent = !domain.job();
  }
  for (const auto& entry : timeline.tracks) held_by_track.emplace(entry.first, 0);  // It has gone.
  // A caller who sees none of the ring's records knows nothing of earlier times.
  const bool steady = timeline.no_gaps && timeline.next_sequence != 0;
  for (const auto& [name, held] : held_by_track) {
    const auto track = timeline.tracks.find(name);
    if (track != timeline.tracks.end() && track->second.updated_ns >= taken_ns) continue;
    SetCounter(timeline, name, held, steady ? std::optional(held) : std::nullopt);
  }
}

void PerfettoTrace::SetCounter(Timeline& timeline, const std::string& name, uint64_t value,
                               std::optional<uint64_t> earlier) {
  if (!filter_.CoversDomain(name)) return;
  Track& track = timeline.tracks[name];
  if (track.updated_ns == 0) track.value = earlier;
  track.updated_ns = timeline.now_ns;
  if (timeline.now_ns >= filter_.before_ns) return;
  if (timeline.now_ns >= timeline.start_ns && track.value != value) {
    if (timeline.now_ns > timeline.start_ns) WriteInitialValue(timeline, name, track);
    WriteCounter(timeline, name, timeline.now_ns, value);
    track.written = true;
  }
  track.value = value;
}

void PerfettoTrace::WriteInitialValue(const Timeline& timeline, const std::string& name,
                                      Track& track) {
  if (std::exchange(track.written, true) || !track.value) return;
  WriteCounter(timeline, name, timeline.start_ns, *track.value);
}

void PerfettoTrace::WriteCounter(const Timeline& timeline, const std::string& name, uint64_t ns,
                                 uint64_t value) {
  const uint32_t pid = PidOfDevice(timeline.device);
  NameProcess(pid, absl::StrCat("device ", timeline.device));
  WriteObject(absl::StrFormat(R"({"ph":"C","name":%s,"pid":%d,"ts":%d,"args":{"held bytes":%d}})",
                              JsonString(name), pid, Micros(ns), value));
}

void PerfettoTrace::AddInstantEvent(const v1::Event& event) {
  ++records_;
  const uint32_t pid = event.has_pid() ? event.pid() : PidOfDevice(event.device());
  NameProcess(pid, event.has_pid() ? event.domain() : absl::StrCat("device ", event.device()));
  const std::string name =
      event.has_failure() ? "refused " + FormatBytes(Bytes(event.failure().requested_bytes()))
                          : EnumName(event.kind()) +
                                (event.has_bytes() ? " " + FormatBytes(Bytes(event.bytes())) : "");
  WriteObject(absl::StrFormat(
      R"({"ph":"i","s":"t","cat":"%s","name":"%s","pid":%d,"tid":%d,"ts":%d,"args":%s})",
      EnumName(event.kind()), name, pid, pid, Micros(event.wall_ns()),
      absl::StripTrailingAsciiWhitespace(ToJson(event))));
  const bool moves = event.has_duration_ns();
  if (!event.has_waited_ns() && !moves) return;
  // Asynchronous slices, because the waits and moves of one process may overlap. Perfetto gives
  // each name a track, so the size stays out of it.
  const uint64_t end = event.wall_ns() - std::min(event.wall_ns(), event.grant_ns());
  const uint64_t begin = end - std::min(end, moves ? event.duration_ns() : event.waited_ns());
  for (const auto& [phase, ns] : {std::pair{"b", begin}, {"e", end}}) {
    WriteObject(absl::StrFormat(
        R"({"ph":"%s","cat":"%s","name":"%s","id2":{"local":"0x%x"},"pid":%d,"tid":%d,"ts":%d,)"
        R"("args":{"bytes":%d}})",
        phase, moves ? EnumName(event.kind()) : "wait", moves ? EnumName(event.kind()) : "waiting",
        records_, pid, pid, Micros(ns), event.bytes()));
  }
}

void PerfettoTrace::NameProcess(uint32_t pid, const std::string& name) {
  if (!named_pids_.insert(pid).second) return;
  WriteObject(absl::StrFormat(R"({"ph":"M","name":"process_name","pid":%d,"args":{"name":%s}})",
                              pid, JsonString(name)));
}

void PerfettoTrace::WriteObject(const std::string& object) {
  absl::StrAppend(&text_, std::exchange(empty_, false) ? "\n" : ",\n", object);
}

absl::Status PerfettoTrace::Flush() {
  const std::string text = std::exchange(text_, {});
  return file_.Write(std::as_bytes(std::span(text)));
}

absl::Status PerfettoTrace::Finish() {
  size_t tracks = 0;
  for (auto& [device, timeline] : timelines_) {
    const uint64_t end = std::min(timeline.now_ns, filter_.before_ns);
    for (auto& [name, track] : timeline.tracks) {
      const bool idle = !track.written && !track.permanent && track.value == 0U;
      if (end < timeline.start_ns || !track.value || idle) continue;
      WriteInitialValue(timeline, name, track);
      WriteCounter(timeline, name, end, *track.value);
      ++tracks;
    }
  }
  text_ += "\n]}\n";
  MB_RETURN_IF_ERROR(Flush());
  MB_RETURN_IF_ERROR(file_.Commit());
  if (missing_records_ != 0) {
    Warn("the tracks lack the changes of " + Plural(missing_records_, "record") +
         ": other users', or overwritten before being read");
  }
  if (path_ == "-" || path_ == "/dev/stdout") return absl::OkStatus();
  return Print(absl::StrFormat("wrote %s and %s to %s; open it in Perfetto (ui.perfetto.dev)\n",
                               Plural(tracks, "memory track"), Plural(records_, "record"),
                               Quote(path_)));
}

}  // namespace mb::cli
