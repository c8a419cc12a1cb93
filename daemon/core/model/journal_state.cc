#include "daemon/core/model/journal_state.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "daemon/core/api/buffer_name.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::core {
namespace {

struct RecordApplier {
  void operator()(const DevicesRecord& record) { saved.devices = record; }
  void operator()(const CountersRecord& record) { saved.counters = record; }
  void operator()(const DomainRecord& record) {
    saved.domains[record.name] = record;
    saved.generations.erase(record.name);
  }
  void operator()(const DomainEnd& end) {
    saved.domains.erase(end.name);
    if (end.generation != 0) saved.generations[end.name] = end.generation;
  }
  void operator()(const ProcessRecord& record) { saved.processes[record.peer.process] = record; }
  void operator()(const ClientRecord& record) { saved.clients[record.id].record = record; }
  void operator()(const ChargeRecord& record) { Of(record).charges[record.id] = record; }
  void operator()(const HoldRecord& record) { Of(record).holds[record.id] = record; }
  void operator()(const UseRecord& record) { Of(record).uses[record.id] = record; }
  void operator()(const ReceiptRecord& record) {
    Of(record).receipts.Keep(record.request, record.receipt);
  }
  void operator()(const BufferRecord& record) { saved.buffers[record.key].record = record; }
  void operator()(const SealRecord& record) { saved.buffers[record.key].seal = record; }
  void operator()(const EndRecord& end) {
    if (end.of == EndRecord::Of::kProcess) saved.processes.erase(ProcessId{end.id});
    if (end.of == EndRecord::Of::kClient) saved.clients.erase(ClientId{end.id});
    if (end.of == EndRecord::Of::kCharge) Of(end).charges.erase(ChargeId{end.id});
    if (end.of == EndRecord::Of::kHold) Of(end).holds.erase(ReuseHoldId{end.id});
    if (end.of == EndRecord::Of::kUse) Of(end).uses.erase(SharedUseId{end.id});
    if (end.of == EndRecord::Of::kBuffer) saved.buffers.erase(SharedUseId{end.id});
  }

  // A client that no ClientRecord describes keeps the id zero, which Check() rejects.
  template <typename Part>
  JournaledClient& Of(const Part& part) {
    return saved.clients[part.client];
  }

  JournalState& saved;
};

class JournalStateCheck {
 public:
  explicit JournalStateCheck(const JournalState& saved) : saved_(saved) {}

  absl::Status Run() {
    if (std::max(saved_.counters.id_limit, saved_.counters.jobs_made) > kHighest) {
      return InconsistentError("the count of ids");
    }
    for (const auto& [name, generation] : saved_.generations) {
      if (generation > kHighest) return InconsistentError("the domain " + Quote(name));
    }
    for (const auto& [name, domain] : saved_.domains) {
      if (!IsValid(domain)) return InconsistentError("the domain " + Quote(name));
    }
    for (const auto& [id, client] : saved_.clients) {
      if (!IsValid(client)) return InconsistentError(absl::StrFormat("client %d", Raw(id)));
    }
    std::set<ProcessId> ids;
    for (const auto& [id, process] : saved_.processes) {
      if (!attached_.contains(id) || !ids.insert(process.peer.process).second ||
          !AreDevices(process.devices)) {
        return InconsistentError(absl::StrFormat("pid %d", process.peer.pid));
      }
    }
    for (const auto& [key, buffer] : saved_.buffers) {
      if (!IsValid(key, buffer))
        return InconsistentError("the shared buffer " + Quote(buffer.record.name));
    }
    return absl::OkStatus();
  }

 private:
  // No real count gets this high, and one that starts this high still cannot wrap.
  static constexpr uint64_t kHighest = uint64_t{1} << 62;
  // The bound on a guarantee or a lazy segment, which need not fit on a device.
  static constexpr Bytes kLargestUncharged{uint64_t{1} << 47};

  static absl::Status InconsistentError(const std::string& what) {
    return absl::DataLossError("its records of " + what + " do not add up");
  }

  template <typename Id>
  bool IsNewId(Id id) {
    return Raw(id) != 0 && Raw(id) < saved_.counters.id_limit && ids_.insert(Raw(id)).second;
  }
  bool IsDevice(DeviceIndex device) const { return device < saved_.devices.uuids.size(); }
  bool AreDevices(const std::vector<DeviceIndex>& devices) const {
    return std::all_of(devices.begin(), devices.end(), [&](auto index) { return IsDevice(index); });
  }
  bool ArePeaks(const std::vector<DeclaredPeak>& peaks) const {
    return std::all_of(peaks.begin(), peaks.end(),
                       [&](const DeclaredPeak& peak) { return IsDevice(peak.device); });
  }
  // Bounds the sum of everything, so that no account saturates.
  bool AddsWithinBounds(Bytes size) { return (total_ += size) < Bytes(kHighest); }

  bool IsValid(const DomainRecord& domain) {
    const std::string parent_name = ParentName(domain.name);
    const auto parent = saved_.domains.find(parent_name);
    const bool placed = parent == saved_.domains.end() ? parent_name.empty() && !domain.job
                                                       : domain.job || !parent->second.job;
    const DomainSettings& settings = domain.settings;
    return placed && CheckDomainName(domain.name).ok() && IsNewId(domain.id) &&
           domain.generation <= kHighest && (domain.job || !domain.inherits_priority) &&
           (settings.kind == DomainKind::kQuery || settings.kind == DomainKind::kCache) &&
           settings.pool >= PoolPolicy::kBestFit && settings.pool <= PoolPolicy::kDirect &&
           settings.min.Resolve(Bytes()) <= kLargestUncharged && AreDevices(settings.devices) &&
           AreDevices(domain.bound) && ArePeaks(domain.peaks);
  }

  bool IsValid(const JournaledClient& client) {
    const ClientRecord& record = client.record;
    attached_.insert(record.process);
    if (!IsNewId(record.id) || !saved_.processes.contains(record.process) ||
        !saved_.domains.contains(record.domain) || !AreDevices(record.present) ||
        !ArePeaks(record.peaks) || client.holds.size() > kMaxHoldsPerClient) {
      return false;
    }
    for (const SpilledRecord& spilled : record.spilled) {
      if (!IsDevice(spilled.device) || !AddsWithinBounds(spilled.bytes + spilled.host))
        return false;
    }
    std::unordered_map<RequestId, std::pair<uint64_t, uint32_t>> grants;
    for (const auto& [id, charge] : client.charges) {
      if (!IsValid(charge)) return false;
      if (Raw(charge.request) == 0) continue;
      const std::pair grant(Raw(id) - charge.place, charge.count);
      if (charge.place >= charge.count || charge.count > kMaxSegmentsPerRequest ||
          grants.emplace(charge.request, grant).first->second != grant) {
        return false;
      }
    }
    for (const auto& [id, hold] : client.holds) {
      if (!IsNewId(id) || !IsDevice(hold.device)) return false;
    }
    for (const auto& [id, use] : client.uses) {
      const auto buffer = saved_.buffers.find(use.buffer);
      if (!IsNewId(id) || buffer == saved_.buffers.end()) return false;
      if (buffer->second.seal.sealed) continue;
      if (id != use.buffer || buffer->second.record.domain != record.domain) return false;
      filled_.insert(id);
    }
    return true;
  }

  bool IsValid(const ChargeRecord& charge) {
    const bool segment =
        charge.kind == ChargeKind::kSegment || charge.kind == ChargeKind::kLazySegment;
    const bool sized =
        segment ? !charge.size.zero() && charge.requested <= charge.size && charge.slack.zero()
                : charge.kind == ChargeKind::kReservation;
    return sized && IsNewId(charge.id) && IsDevice(charge.device) &&
           (charge.kind == ChargeKind::kLazySegment ? charge.size <= kLargestUncharged
                                                    : AddsWithinBounds(charge.size)) &&
           (charge.backing == Backing::kIpc || charge.backing == Backing::kVmm);
  }

  bool IsValid(SharedUseId key, const JournaledBuffer& buffer) {
    const BufferRecord& record = buffer.record;
    const BufferName name{NameOwner::Of(record.owner_listener, record.owner), record.name};
    if (record.key != key || Raw(key) >= saved_.counters.id_limit ||
        !saved_.domains.contains(record.domain) || (record.named && !names_.insert(name).second)) {
      return false;
    }
    const Sealed* sealed = buffer.seal.sealed.get();
    if (sealed == nullptr) return filled_.contains(key);
    return IsNewId(sealed->id) && IsDevice(sealed->device) && AddsWithinBounds(sealed->charged) &&
           CheckMetadata(sealed->metadata, sealed->size).ok();
  }

  const JournalState& saved_;
  std::unordered_set<uint64_t> ids_;
  std::set<ProcessId> attached_;
  std::set<SharedUseId> filled_;
  std::set<BufferName> names_;
  Bytes total_;
};

}  // namespace

void JournalState::Apply(const Record& record) { std::visit(RecordApplier{*this}, record); }

absl::Status JournalState::Check() const { return JournalStateCheck(*this).Run(); }

}  // namespace mb::core
