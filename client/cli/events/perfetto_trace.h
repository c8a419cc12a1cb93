#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "client/cli/base/user_files.h"
#include "client/cli/events/event_filter.h"

namespace mb::cli {

// Writes records in the Trace Event Format, the JSON that Perfetto opens: for each device a counter
// track of each domain's held bytes, and for each process its records and waits. A track takes the
// figures that the records state, never a running sum, so it does not need the ring's beginning.
class PerfettoTrace {
 public:
  explicit PerfettoTrace(EventFilter filter) : filter_(std::move(filter)) {}

  // "-" is standard output. A file appears only at Finish().
  absl::Status Open(const std::string& path);
  // Takes each ring's records in order, unfiltered: those before the span give its first figures.
  absl::Status Add(const v1::ReadEventsResponse& batch);
  // Adds the domains that no record tells of. Call it after the device's activity records, with a
  // status from before they were read: at `taken_ns`, and when the ring was at most at `next`.
  void AddStatus(const v1::DeviceStatus& status, uint64_t taken_ns, uint64_t next);
  absl::Status Finish();

 private:
  struct Track {
    std::optional<uint64_t> value;  // The latest within the span, or before it.
    uint64_t updated_ns = 0;        // When a record last stated a figure.
    bool written = false;
    bool permanent = false;  // A domain that exists now and is no job, so it is shown even if idle.
  };
  struct Timeline {
    DeviceIndex device = 0;
    uint64_t start_ns = 0;
    uint64_t now_ns = 0;
    uint64_t next_sequence = 0;     // Zero before the first record.
    bool has_first_record = false;  // The ring still has sequence 1, before which nothing was held.
    bool no_gaps = true;            // Every change since `start_ns` has been seen.
    std::map<std::string, Track> tracks;
  };

  Timeline& TimelineOf(DeviceIndex device, uint64_t first_ns);
  void AddCounters(const v1::Event& event);
  void AddInstantEvent(const v1::Event& event);
  // `earlier` is what the track held since the timeline's start, if this is its first figure.
  void SetCounter(Timeline& timeline, const std::string& name, uint64_t value,
                  std::optional<uint64_t> earlier);
  void WriteInitialValue(const Timeline& timeline, const std::string& name, Track& track);
  void WriteCounter(const Timeline& timeline, const std::string& name, uint64_t ns, uint64_t value);
  void NameProcess(uint32_t pid, const std::string& name);
  void WriteObject(const std::string& object);
  absl::Status Flush();

  EventFilter filter_;
  std::string path_;
  OutputFile file_;
  std::string text_;
  bool empty_ = true;
  std::map<DeviceIndex, Timeline> timelines_;
  std::set<uint32_t> named_pids_;
  uint64_t records_ = 0;
  uint64_t missing_records_ = 0;
};

}  // namespace mb::cli
