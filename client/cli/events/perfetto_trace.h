#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "client/cli/base/user_files.h"
#include "client/cli/events/event_filter.h"

namespace mb::cli {

// Writes event records in the Trace Event Format, the JSON that Perfetto opens. Each device gets a
// counter track of held bytes for each domain, and each process gets its records and waits. A
// counter takes the totals that the records state and is never a running sum, so it is right even
// if the ring's oldest records were overwritten.
class PerfettoTrace {
 public:
  explicit PerfettoTrace(EventFilter filter) : filter_(std::move(filter)) {}

  // "-" is standard output. A file appears only at Finish().
  absl::Status Open(const std::string& path);
  // Pass each ring's records in order and unfiltered: those before the filter's time range give the
  // counters their initial values.
  absl::Status Add(const v1::ReadEventsResponse& batch);
  // Adds counters for the domains that no record mentions. Call it after adding the device's
  // activity records, with a `status` that was taken before they were read. `taken_ns` is its wall
  // time, and the ring's next sequence was then at most `next`.
  void AddStatus(const v1::DeviceStatus& status, uint64_t taken_ns, uint64_t next);
  // Ends the counters, commits the file and prints a summary.
  absl::Status Finish();

 private:
  // The counter of one domain, or of a whole device.
  struct Track {
    std::optional<uint64_t> value;  // The latest before the end of the filter's time range.
    uint64_t updated_ns = 0;        // When a record last gave a value.
    bool written = false;
    bool permanent = false;  // The domain exists now and is no job, so it is shown even if idle.
  };
  // The counters of one device, and how far its records have been read.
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
  // Sets the track `name` to `value`. If that is the track's first value, `earlier` is what it held
  // from the timeline's start until now, where known.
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
