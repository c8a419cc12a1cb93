#include "daemon/core/restore.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "daemon/core/access.h"
#include "daemon/core/parts.h"

namespace mb::core {
namespace {

// Gives the devices in records their indexes of today.
class Renumbering {
 public:
  Renumbering(World& world, const std::vector<std::string>& uuids)
      : world_(world), uuids_(uuids), indexes_(uuids.size()) {
    for (DeviceIndex before = 0; before < uuids.size(); ++before) {
      for (DeviceIndex now = 0; now < world.devices.size(); ++now) {
        if (world.devices[now].spec.uuid != uuids[before]) continue;
        if (!indexes_[before] || now == before) indexes_[before] = now;
      }
    }
  }

  void Apply(Saved& saved) {
    for (auto& [name, domain] : saved.domains) {
      Apply(domain.settings);
      Filter(domain.bound);
      Filter(domain.peaks);
    }
    for (auto& [id, process] : saved.processes) Filter(process.devices);
    for (auto& [client_id, client] : saved.clients) {
      Filter(client.record.present);
      Filter(client.record.peaks);
      for (auto& [id, charge] : client.charges) Keep(charge.device);
      std::erase_if(client.holds, [&](const auto& hold) { return !IsHere(hold.second.device); });
      for (auto& [id, hold] : client.holds) Keep(hold.device);
    }
    for (auto& [key, buffer] : saved.buffers) {
      if (buffer.seal.sealed) Apply(buffer);
    }
  }

 private:
  static DeviceIndex& DeviceOf(DeviceIndex& device) { return device; }
  static DeviceIndex& DeviceOf(DeclaredPeak& peak) { return peak.device; }

  bool IsHere(DeviceIndex before) const {
    return indexes_[before] && *indexes_[before] < world_.devices.size();
  }

  // A device that this daemon lacks gets an index past the others.
  void Keep(DeviceIndex& device) {
    if (!indexes_[device]) {
      indexes_[device] = world_.devices.size() + world_.absent_devices.size();
      world_.absent_devices.push_back(uuids_[device]);
    }
    device = *indexes_[device];
  }

  template <typename Entry>
  void Filter(std::vector<Entry>& entries) {
    std::erase_if(entries, [&](Entry entry) { return !IsHere(DeviceOf(entry)); });
    for (Entry& entry : entries) Keep(DeviceOf(entry));
  }

  // A domain stays pinned to a device that has gone, and gets back one that has returned.
  void Apply(DomainSettings& settings) {
    std::vector<std::string> served;
    served.reserve(world_.devices.size());
    for (const Device& device : world_.devices) served.push_back(device.spec.uuid);
    const std::vector<std::string> were_absent = std::exchange(settings.absent_devices, {});
    for (const DeviceIndex before : settings.devices) {
      if (!IsHere(before)) settings.absent_devices.push_back(uuids_[before]);
    }
    Filter(settings.devices);
    for (const std::string& name : were_absent) {
      if (const std::optional<DeviceIndex> device = FindDeviceAmong(served, name)) {
        settings.devices.push_back(*device);
      } else {
        settings.absent_devices.push_back(name);
      }
    }
  }

  // Without its device, all that is left of a buffer is that its users can close it.
  void Apply(SavedBuffer& buffer) {
    const DeviceIndex before = buffer.seal.sealed->device;
    if (IsHere(before) && indexes_[before] == before) return;
    Sealed sealed{.id = buffer.seal.sealed->id};
    if (IsHere(before)) {
      sealed = *buffer.seal.sealed;
      Keep(sealed.device);
    } else {
      buffer.record.named = false;
    }
    buffer.seal.sealed = std::make_shared<const Sealed>(std::move(sealed));
  }

  World& world_;
  const std::vector<std::string>& uuids_;
  std::vector<std::optional<DeviceIndex>> indexes_;
};

// The journal does not say that a job is bound to an absent device. When that device returns, the
// job's charges there do, and its guarantee and its peak count there again.
void BindJobsWhereCharged(const World& world, Saved& saved) {
  for (const auto& [client_id, client] : saved.clients) {
    std::set<DeviceIndex> devices;
    for (const auto& [id, charge] : client.charges) {
      const bool charged = charge.kind != ChargeKind::kLazySegment && !charge.size.zero();
      if (charged && charge.device < world.devices.size()) devices.insert(charge.device);
    }
    for (DomainRecord* job = &saved.domains.at(client.record.domain); job->job;
         job = &saved.domains.at(ParentName(job->name))) {
      for (const DeviceIndex device : devices) {
        if (std::count(job->bound.begin(), job->bound.end(), device) > 0) continue;
        job->bound.push_back(device);
        const Bytes peak = job->peak_to_bind.Resolve(world.devices[device].spec.total);
        job->peaks.push_back({device, RoundUp(peak, kSegmentUnit)});
      }
    }
  }
}

void RestorePeak(Burster& burster, Account& account, Bytes peak) {
  peak = std::min(peak, CapOf(account));
  if (!peak.zero() && account.burster == nullptr) Ledger::Declare(burster, account, peak);
}

void RestoreCharge(Parts& parts, Client& client, const ChargeRecord& record) {
  if (record.device >= client.stakes.size()) {
    client.stranded.emplace(record.id, record);
    return;
  }
  Stake& stake = client.stakes[record.device];
  if (record.kind != ChargeKind::kLazySegment && !record.size.zero()) {
    parts.clients.Arrive(stake);
    parts.charges.Take(stake, record.size);
  }
  const bool segment = record.kind == ChargeKind::kSegment;
  parts.charges.List(stake, record.id,
                     {.kind = record.kind,
                      .device = record.device,
                      .size = record.size,
                      .requested = record.requested,
                      .memory = segment ? record.id : ChargeId{},
                      .request = record.request,
                      .backing = record.backing,
                      .secondhand = record.secondhand});
  if (segment) SetOrigin(parts.world, stake, client.charges.at(record.id), Origin::kInherited);
  parts.charges.SetSlack(client, record.id, record.slack);
  if (Raw(record.request) == 0) return;
  const GrantRecord grant{ChargeId{Raw(record.id) - record.place}, record.count};
  ++client.grants.emplace(record.request, grant).first->second.live;
}

void RestoreClient(Parts& parts, const SavedClient& saved, const ProcessRecord& process) {
  const ClientRecord& record = saved.record;
  Client& client = parts.clients.Restore(record, process, *parts.domains.all().at(record.domain));
  for (const auto& [device, peak] : record.peaks) {
    RestorePeak(client.burster, client.stakes[device].account, peak);
  }
  for (const DeviceIndex device : record.present) parts.clients.Arrive(client.stakes[device]);
  for (const auto& [id, charge] : saved.charges) RestoreCharge(parts, client, charge);
  for (const auto& [id, hold] : saved.holds) {
    client.holds.emplace(id, hold.device);
    client.domain->shares[hold.device].pool.BeginHold();
  }
  saved.receipts.ForEach([&](RequestId id, Receipt receipt) {
    receipt.arrival = std::clamp(receipt.arrival, Instant(), parts.world.now);
    client.receipts.Keep(id, receipt);
  });
}

void RestoreBuffers(Parts& parts, const Saved& saved, const std::set<ChargeId>& at_hand) {
  std::map<UseId, SharedBuffer*> buffers;
  std::multimap<uint64_t, SharedBuffer*> by_idle_place;
  for (const auto& [key, buffer] : saved.buffers) {
    SharedBuffer& restored =
        parts.shelf.Restore(buffer.record, *parts.domains.all().at(buffer.record.domain));
    buffers.emplace(key, &restored);
    by_idle_place.emplace(buffer.record.idle_place, &restored);
    const std::shared_ptr<const Sealed>& sealed = buffer.seal.sealed;
    if (!sealed) continue;
    restored.by_descriptor = buffer.seal.by_descriptor;
    if (!sealed->charged.zero()) {
      restored.reach = at_hand.contains(sealed->id) ? Reach::kHandedBack : Reach::kMissing;
    }
    parts.shelf.Seal(restored, sealed);
  }
  for (const auto& [client_id, saved_client] : saved.clients) {
    Client& client = *parts.clients.WithId(client_id);
    for (const auto& [id, use] : saved_client.uses) {
      buffers.at(use.buffer)->uses.emplace(id, &client);
      parts.sharing.List(client, use.request, id, *buffers.at(use.buffer));
    }
  }
  for (const auto& [place, buffer] : by_idle_place) parts.shelf.Settle(*buffer);
  if (!buffers.empty()) parts.sharing.AwaitHandBacks();
}

}  // namespace

void Domains::Restore(const Saved& saved) {
  jobs_made_ = saved.counters.jobs_made;
  for (const auto& [name, domain] : domains_) {
    const auto record = saved.domains.find(name);
    // The id that it was made with may be an old one, if the wall clock has stepped back.
    domain->id = record != saved.domains.end() ? record->second.id : DomainId{world_.NextId()};
    domain->children.clear();
    if (domain->parent != nullptr) domain->parent->children.emplace(domain->id, domain.get());
  }
  for (const auto& [name, generation] : saved.generations) {
    const auto back = domains_.find(name);
    uint64_t& known = back != domains_.end() ? back->second->generation : generations_[name];
    known = std::max(known, back != domains_.end() ? generation + 1 : generation);
  }
  for (const auto& [name, record] : saved.domains) {
    const auto found = domains_.find(name);
    Domain& domain = found != domains_.end() ? *found->second : Recreate(record);
    domain.generation = std::max(domain.generation, record.generation);
    if (!record.job) domain.owner = record.owner;
    generations_.erase(name);
    if (record.frozen && !std::exchange(domain.frozen, true)) ApplyLimits(domain);
  }
}

Domain& Domains::Recreate(const DomainRecord& record) {
  const auto parent = domains_.find(ParentName(record.name));
  Domain& domain =
      Create(parent == domains_.end() ? nullptr : parent->second.get(), record.name, record.id);
  domain.job = record.job;
  domain.owner = record.owner;
  domain.inherits_priority = record.inherits_priority;
  domain.settings = record.settings;
  if (!record.job) {
    // The configuration has no such domain, so its old limits must not decide which jobs fit.
    domain.settings.min = SizeSpec();
    if (IsPersonal(world_, domain)) domain.settings.max = world_.settings.per_user->max;
  }
  domain.peak_to_bind = record.peak_to_bind;
  for (Share& share : domain.shares) share.bound = !record.job;
  for (const DeviceIndex device : record.bound) domain.shares[device].bound = true;
  ApplyLimits(domain);
  // A guarantee that today's limits cannot keep would make every request near it hopeless.
  if (!CheckTree(domain, Guarantees::kAll).ok()) {
    domain.settings.min = SizeSpec();
    ApplyLimits(domain);
  }
  FitPools(domain);
  for (const auto& [device, peak] : record.peaks) {
    if (record.job && domain.shares[device].bound) {
      RestorePeak(domain.burster, domain.shares[device].account, peak);
    }
  }
  return domain;
}

void Restore(Parts& parts, Saved saved, const std::set<ChargeId>& at_hand) {
  World& world = parts.world;
  world.next_id = std::max(world.next_id, saved.counters.id_limit);
  Renumbering(world, saved.devices.uuids).Apply(saved);
  BindJobsWhereCharged(world, saved);
  parts.domains.Restore(saved);
  for (const auto& [id, client] : saved.clients) {
    RestoreClient(parts, client, saved.processes.at(client.record.process));
  }
  RestoreBuffers(parts, saved, at_hand);
  for (const auto& [name, record] : saved.domains) {
    const auto found = parts.domains.all().find(name);
    if (found != parts.domains.all().end()) parts.domains.Prune(*found->second);
  }
  parts.unmanaged.Reconsider();
  if (!saved.clients.empty()) world.settled_at = world.now + world.settings.timing.reclaim;
}

}  // namespace mb::core
