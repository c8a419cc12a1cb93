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

// The format hangs counters on processes, so each device poses as one, above Linux's highest pid.
uint32_t PidOfDevice(DeviceIndex device) { return 5'000'000 + device; }

// Whole ones, since a reader's doubles have no room for a fraction beside the time since 1970.
uint64_t Micros(uint64_t ns) { return ns / 1000; }

// What a level that the record puts at `after` held just before it.
uint64_t Undo(const v1::Event& event, uint64_t after) {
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
    if (!event.has_failure()) AddLevels(event);
    if (filter_.Matches(event)) AddMark(event);
  }
  return Flush();
}

PerfettoTrace::Timeline& PerfettoTrace::TimelineOf(DeviceIndex device, uint64_t first_ns) {
  const Timeline fresh{device, std::max(first_ns, filter_.after_ns), first_ns};
  return timelines_.try_emplace(device, fresh).first->second;
}

void PerfettoTrace::AddLevels(const v1::Event& event) {
  Timeline& line = TimelineOf(event.device(), event.wall_ns());
  line.now_ns = std::max(line.now_ns, event.wall_ns());  // The wall clock may be set back.
  if (line.next_sequence == 0) {
    line.from_first = event.sequence() == 1;
  } else if (event.sequence() > line.next_sequence) {
    missing_ += event.sequence() - line.next_sequence;
    line.unbroken = false;
  }
  line.next_sequence = event.sequence() + 1;
  if (!event.has_held_bytes()) return;

  const auto set = [&](const std::string& name, uint64_t value) {
    const uint64_t earlier = line.from_first ? 0 : Undo(event, value);
    SetLevel(line, name, value, line.unbroken ? std::optional(earlier) : std::nullopt);
  };
  const std::string& domain = event.domain();
  set(domain, event.held_bytes());
  // An older daemon's record leaves its domain's ancestors untold.
  if (event.enclosing_held_bytes().empty()) line.unbroken = false;
  size_t end = 0;
  for (const uint64_t held : event.enclosing_held_bytes()) {
    set(end == 0 ? kWholeDevice : domain.substr(0, end), held);
    end = domain.find('/', end + 1);
    if (end == std::string::npos) break;
  }
}

void PerfettoTrace::AddStatus(const v1::DeviceStatus& status, uint64_t taken_ns, uint64_t next) {
  Timeline& line = TimelineOf(status.device().index(), taken_ns);
  if (line.next_sequence != 0 && line.next_sequence < next) {
    missing_ += next - line.next_sequence;
    line.unbroken = false;
  }
  line.now_ns = std::max(line.now_ns, taken_ns);
  std::map<std::string, uint64_t> levels = {{kWholeDevice, status.held_bytes()}};
  for (const v1::DomainStatus& domain : status.domains()) {
    levels[domain.name()] = domain.held_bytes();
    if (filter_.CoversDomain(domain.name())) line.tracks[domain.name()].lasting = !domain.job();
  }
  for (const auto& entry : line.tracks) levels.emplace(entry.first, 0);  // It has gone.
  // A caller who sees none of the ring's records knows nothing of earlier times.
  const bool steady = line.unbroken && line.next_sequence != 0;
  for (const auto& [name, held] : levels) {
    const auto track = line.tracks.find(name);
    if (track != line.tracks.end() && track->second.stated_ns >= taken_ns) continue;
    SetLevel(line, name, held, steady ? std::optional(held) : std::nullopt);
  }
}

void PerfettoTrace::SetLevel(Timeline& line, const std::string& name, uint64_t value,
                             std::optional<uint64_t> earlier) {
  if (!filter_.CoversDomain(name)) return;
  Track& track = line.tracks[name];
  if (track.stated_ns == 0) track.value = earlier;
  track.stated_ns = line.now_ns;
  if (line.now_ns >= filter_.before_ns) return;
  if (line.now_ns >= line.start_ns && track.value != value) {
    if (line.now_ns > line.start_ns) ShowStart(line, name, track);
    PutLevel(line, name, line.now_ns, value);
    track.shown = true;
  }
  track.value = value;
}

void PerfettoTrace::ShowStart(const Timeline& line, const std::string& name, Track& track) {
  if (std::exchange(track.shown, true) || !track.value) return;
  PutLevel(line, name, line.start_ns, *track.value);
}

void PerfettoTrace::PutLevel(const Timeline& line, const std::string& name, uint64_t ns,
                             uint64_t value) {
  const uint32_t pid = PidOfDevice(line.device);
  NameProcess(pid, absl::StrCat("device ", line.device));
  Put(absl::StrFormat(R"({"ph":"C","name":%s,"pid":%d,"ts":%d,"args":{"held bytes":%d}})",
                      JsonString(name), pid, Micros(ns), value));
}

void PerfettoTrace::AddMark(const v1::Event& event) {
  ++records_;
  const uint32_t pid = event.has_pid() ? event.pid() : PidOfDevice(event.device());
  NameProcess(pid, event.has_pid() ? event.domain() : absl::StrCat("device ", event.device()));
  const std::string name =
      event.has_failure() ? "refused " + FormatBytes(Bytes(event.failure().requested_bytes()))
                          : EnumName(event.kind()) +
                                (event.has_bytes() ? " " + FormatBytes(Bytes(event.bytes())) : "");
  Put(absl::StrFormat(
      R"({"ph":"i","s":"t","cat":"%s","name":"%s","pid":%d,"tid":%d,"ts":%d,"args":%s})",
      EnumName(event.kind()), name, pid, pid, Micros(event.wall_ns()),
      absl::StripTrailingAsciiWhitespace(ToJson(event))));
  if (!event.has_waited_ns()) return;
  // Asynchronous slices, because the waits of one process may overlap.
  const uint64_t end = event.wall_ns() - std::min(event.wall_ns(), event.grant_ns());
  const uint64_t begin = end - std::min(end, event.waited_ns());
  for (const auto& [phase, ns] : {std::pair{"b", begin}, {"e", end}}) {
    Put(absl::StrFormat(
        R"({"ph":"%s","cat":"wait","name":"waiting","id2":{"local":"0x%x"},"pid":%d,"tid":%d,"ts":%d})",
        phase, records_, pid, pid, Micros(ns)));
  }
}

void PerfettoTrace::NameProcess(uint32_t pid, const std::string& name) {
  if (!named_.insert(pid).second) return;
  Put(absl::StrFormat(R"({"ph":"M","name":"process_name","pid":%d,"args":{"name":%s}})", pid,
                      JsonString(name)));
}

void PerfettoTrace::Put(const std::string& object) {
  absl::StrAppend(&text_, std::exchange(empty_, false) ? "\n" : ",\n", object);
}

absl::Status PerfettoTrace::Flush() {
  const std::string text = std::exchange(text_, {});
  return file_.Write(std::as_bytes(std::span(text)));
}

absl::Status PerfettoTrace::Finish() {
  size_t tracks = 0;
  for (auto& [device, line] : timelines_) {
    const uint64_t end = std::min(line.now_ns, filter_.before_ns);
    for (auto& [name, track] : line.tracks) {
      const bool idle = !track.shown && !track.lasting && track.value == 0U;
      if (end < line.start_ns || !track.value || idle) continue;
      ShowStart(line, name, track);
      PutLevel(line, name, end, *track.value);
      ++tracks;
    }
  }
  text_ += "\n]}\n";
  MB_RETURN_IF_ERROR(Flush());
  MB_RETURN_IF_ERROR(file_.Commit());
  if (missing_ != 0) {
    Warn("the tracks lack the changes of " + Plural(missing_, "record") +
         ": other users', or overwritten before being read");
  }
  if (path_ == "-" || path_ == "/dev/stdout") return absl::OkStatus();
  return Print(absl::StrFormat("wrote %s and %s to %s; open it in Perfetto (ui.perfetto.dev)\n",
                               Plural(tracks, "memory track"), Plural(records_, "record"),
                               Quote(path_)));
}

}  // namespace mb::cli
