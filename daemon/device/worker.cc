#include "daemon/device/worker.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "common/base/status_macros.h"
#include "common/os/processes.h"

namespace mb::device {
namespace {

// No charge has this id.
constexpr core::NewSegment kProbe = {ChargeId{UINT64_MAX}, kSegmentUnit};

// Enough for what pools hand on and for shared buffers, which would each need another export. An
// export also takes 30 us while another one is open, and 1 ms if none is.
size_t DescriptorsToKeep() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<size_t>(limit.rlim_cur / 64, 1, 256);
}

std::vector<uint32_t> AncestorsOf(uint32_t pid) {
  constexpr size_t kMost = 256;  // Pids that are reused during the walk could form a loop.
  std::vector<uint32_t> ancestors;
  for (pid_t next = ReadProcess(static_cast<pid_t>(pid)).parent;
       next != 0 && ancestors.size() < kMost; next = ReadProcess(next).parent) {
    ancestors.push_back(next);
  }
  return ancestors;
}

}  // namespace

void Worker::Start(Backing default_backing,
                   std::function<void(absl::StatusOr<core::DeviceSample>)> sampled, Done done) {
  queue_.Push([this, default_backing, sampled = std::move(sampled), done = std::move(done)] {
    const absl::Status result =
        worker_calls_.Track("start it", [&] { return device_.Start(default_backing); });
    if (result.ok() && device_.info().sampled) sampled(Sample());
    done(result);
  });
}

void Worker::Probe(Backing default_backing, Done done) {
  queue_.Push([this, default_backing, done = std::move(done)] {
    const absl::Status result = ProbeOnce(default_backing);
    const bool works = absl::IsResourceExhausted(result) || absl::IsFailedPrecondition(result);
    done(works ? absl::OkStatus() : result);
  });
}

absl::Status Worker::ProbeOnce(Backing default_backing) {
  MB_RETURN_IF_ERROR(
      worker_calls_.Track("read its memory use", [&] { return device_.Read(); }).status());
  if (probes_to_skip_ > 0) {
    --probes_to_skip_;
    return stranding_error_;
  }
  absl::Status result = CreateOne(kProbe.key, kProbe.size, default_backing);
  if (!Discard(kProbe).ok() && !result.ok()) {
    stranding_error_ = result;
    probes_to_skip_ = std::exchange(next_skip_, next_skip_ * 2);
  }
  return result;
}

void Worker::Create(std::vector<core::NewSegment> segments, Backing backing, Done done) {
  queue_.Push([this, segments = std::move(segments), backing, done = std::move(done)] {
    absl::Status result;
    for (const auto& [key, size] : segments) {
      if (!IsCancelled(key)) result = CreateOne(key, size, backing);
      if (!result.ok()) break;
    }
    if (!result.ok()) {
      for (const core::NewSegment& segment : segments) Discard(segment).IgnoreError();
    }
    done(result);
    // The exports overlap the grant's way to the client and the tickets' way back. If one fails,
    // its ticket tries again.
    if (!result.ok() || backing != Backing::kVmm) return;
    for (size_t index = 0; index < std::min(segments.size(), DescriptorsToKeep()); ++index) {
      if (!ExportOne(segments[index].key).ok()) break;
    }
  });
}

void Worker::Export(ChargeId key, std::function<void(absl::StatusOr<Descriptor>)> done) {
  queue_.Push([this, key, done = std::move(done)] { done(ExportOne(key)); });
}

void Worker::Release(ChargeId key, Descriptor inherited, Done done) {
  if (const std::lock_guard lock(mutex_); !segments_.contains(key)) cancelled_.insert(key);
  queue_.Push([this, key, inherited = std::move(inherited), done = std::move(done)]() mutable {
    const auto close = [&] {
      inherited.reset();
      return absl::OkStatus();
    };
    if (inherited) worker_calls_.Track("release memory", close).IgnoreError();
    done(ReleaseOne(key));
    const std::lock_guard lock(mutex_);
    cancelled_.erase(key);
  });
}

bool Worker::IsCancelled(ChargeId key) const {
  const std::lock_guard lock(mutex_);
  return cancelled_.contains(key);
}

std::optional<SegmentHandle> Worker::Find(ChargeId key) const {
  const std::lock_guard lock(mutex_);
  const auto found = segments_.find(key);
  if (found == segments_.end()) return std::nullopt;
  const Memory& memory = found->second.memory;
  return SegmentHandle{memory.ipc_handle, memory.descriptor};
}

absl::StatusOr<core::DeviceSample> Worker::Sample() const {
  const uint64_t sequence_before = call_sequence_;
  const uint64_t ended_before = bytes_ended_;
  MB_ASSIGN_OR_RETURN(MemoryReading reading,
                      sampler_calls_.Track("read its memory use", [&] { return device_.Read(); }));
  if (!reading.free) return core::DeviceSample();
  const Bytes own(bytes_begun_ - ended_before);
  const bool no_call_overlapped = sequence_before % 2 == 0 && call_sequence_ == sequence_before;

  const auto pid = static_cast<uint32_t>(getpid());
  const bool listed = std::any_of(reading.processes.begin(), reading.processes.end(),
                                  [pid](const core::ProcessUse& use) { return use.pid == pid; });
  // A list that lacks a daemon with a context has the pids of another namespace.
  if (!listed && (reading.has_context || !InFirstPidNamespace())) reading.processes.clear();
  Bytes others;
  for (core::ProcessUse& use : reading.processes) {
    if (use.pid == pid) {
      use.bytes -= own;
    } else {
      others += use.bytes;
      use.ancestors = AncestorsOf(use.pid);
      use.stopped = ReadProcess(static_cast<pid_t>(use.pid)).stopped;
    }
  }
  std::erase_if(reading.processes, [](const core::ProcessUse& use) { return use.bytes.zero(); });

  // In a race `own` may be too large by gigabytes. That would look like free memory, which the core
  // would grant.
  const Bytes all = device_.info().total - *reading.free;
  const Bytes absent_context = reading.has_context ? Bytes() : device_.info().context;
  if (no_call_overlapped) unlisted_ = all - own - others + absent_context;
  const Bytes used = no_call_overlapped
                         ? all - own
                         : std::clamp(others + unlisted_ - absent_context, all - own, all);
  return core::DeviceSample{used, std::move(reading.processes), !reading.has_context};
}

absl::Status Worker::CreateOne(ChargeId key, Bytes size, Backing backing) {
  ++call_sequence_;
  bytes_begun_ += size.count();
  absl::StatusOr<Memory> memory =
      worker_calls_.Track("allocate memory", [&] { return device_.Allocate(size, backing); });
  if (!memory.ok()) bytes_ended_ += size.count();
  ++call_sequence_;
  if (!memory.ok()) return memory.status();
  absl::Status shared_status =
      worker_calls_.Track("share memory", [&] { return device_.CreateIpcHandle(*memory); });
  const std::lock_guard lock(mutex_);
  segments_.emplace(key, Segment{*std::move(memory), size});
  return shared_status;
}

absl::StatusOr<Descriptor> Worker::ExportOne(ChargeId key) {
  // Only this thread changes the segments, so it reads them without the lock.
  const auto found = segments_.find(key);
  if (found == segments_.end()) return absl::NotFoundError("the segment has been freed");
  Memory& memory = found->second.memory;
  if (memory.descriptor) return memory.descriptor;
  MB_ASSIGN_OR_RETURN(UniqueFd descriptor, worker_calls_.Track("share memory", [&] {
    return device_.Export(memory.handle);
  }));

  static const size_t most = DescriptorsToKeep();
  Descriptor dropped;  // Closing one calls into the driver, so it outlives the lock.
  const std::lock_guard lock(mutex_);
  if (exported_.size() == most) {
    const auto oldest = segments_.find(exported_.front());
    if (oldest != segments_.end()) dropped = std::move(oldest->second.memory.descriptor);
    exported_.pop_front();
  }
  exported_.push_back(key);
  return memory.descriptor = std::make_shared<UniqueFd>(std::move(descriptor));
}

absl::Status Worker::ReleaseOne(ChargeId key) {
  std::unique_lock lock(mutex_);
  auto entry = segments_.extract(key);
  lock.unlock();
  if (entry.empty()) return absl::OkStatus();
  ++call_sequence_;
  absl::Status result = worker_calls_.Track(
      "release memory", [&] { return device_.Release(std::move(entry.mapped().memory)); });
  bytes_ended_ += entry.mapped().size.count();
  ++call_sequence_;
  return result;
}

absl::Status Worker::Discard(const core::NewSegment& segment) {
  absl::Status result = ReleaseOne(segment.key);
  if (!result.ok()) on_stranded_(segment, result);
  return result;
}

}  // namespace mb::device
