#include "daemon/server/rpc/wire.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::server {
namespace {

absl::Status ReadSize(bool present, const v1::Size& wire, std::optional<SizeSpec>& size) {
  if (!present) return absl::OkStatus();
  if (wire.millionths() > SizeSpec::kWhole) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a share of %d millionths is more than the whole device; use at most %d",
                        wire.millionths(), SizeSpec::kWhole));
  }
  size = mb::FromWire(wire);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<DeviceIndex>> FindDevices(
    const google::protobuf::RepeatedPtrField<std::string>& names, const core::Broker& broker) {
  std::vector<DeviceIndex> devices;
  for (const std::string& name : names) {
    MB_ASSIGN_OR_RETURN(const DeviceIndex device, broker.FindDevice(name));
    // A job keeps the list, so repeats must not lengthen it.
    if (std::count(devices.begin(), devices.end(), device) == 0) devices.push_back(device);
  }
  return devices;
}

v1::AccountList AccountsToWire(const std::vector<std::string>& names) {
  v1::AccountList wire;
  for (const std::string& name : names) wire.add_names(Printable(name));
  return wire;
}

std::vector<std::string> AccountsFromWire(const v1::AccountList& wire) {
  return {wire.names().begin(), wire.names().end()};
}

absl::Status ReadAccess(const v1::DomainSettings& wire, core::DomainChange& change) {
  if (wire.has_as_default()) change.as_default = wire.as_default();
  if (wire.anyone()) {
    if (!wire.users().names().empty() || !wire.groups().names().empty()) {
      return absl::InvalidArgumentError(
          "a domain cannot both admit anyone and list users or groups; set one of the two");
    }
    change.users.emplace();
    change.groups.emplace();
    change.restricted = false;
    return absl::OkStatus();
  }
  if (wire.has_users()) change.users = AccountsFromWire(wire.users());
  if (wire.has_groups()) change.groups = AccountsFromWire(wire.groups());
  if (wire.has_anyone() || (change.users && change.users->empty()) ||
      (change.groups && change.groups->empty())) {
    change.restricted = true;
  }
  return absl::OkStatus();
}

}  // namespace

v1::Device ToWire(DeviceIndex index, const device::DeviceInfo& info, Bytes budget,
                  BackingPolicy policy) {
  v1::Device wire;
  wire.set_index(index);
  wire.set_uuid(info.uuid);
  wire.set_name(info.name);
  wire.set_backend(static_cast<v1::Backend>(info.backend));
  wire.set_total_bytes(info.total.count());
  wire.set_budget_bytes(budget.count());
  wire.set_backing(static_cast<v1::Backing>(policy));
  wire.set_has_vmm(info.has_vmm);
  return wire;
}

v1::Domain ToWire(const core::DomainInfo& domain, const state::DomainNotes& notes) {
  v1::Domain wire;
  wire.set_name(domain.name);
  wire.set_id(Raw(domain.id));
  wire.set_generation(domain.generation);
  wire.set_job(domain.job);
  wire.set_frozen(domain.frozen);
  wire.set_retired(domain.retired);
  wire.set_admits(static_cast<v1::Admits>(domain.admits));
  wire.set_former_parent(notes.former_parent);
  for (const auto& [key, configured] : notes.overrides) {
    v1::Override& entry = *wire.add_overrides();
    entry.set_key(key);
    entry.set_configured(Printable(configured));
  }
  for (const auto& [key, value, reason] : notes.dormant) {
    v1::DormantSetting& entry = *wire.add_dormant();
    entry.set_key(key);
    entry.set_value(Printable(value));
    entry.set_reason(Printable(reason));
  }

  const core::DomainSettings& settings = domain.settings;
  v1::DomainSettings& out = *wire.mutable_settings();
  *out.mutable_min() = mb::ToWire(settings.min);
  *out.mutable_max() = mb::ToWire(settings.max);
  out.set_priority(settings.priority);
  out.set_kind(static_cast<v1::DomainKind>(settings.kind));
  v1::DeviceList& devices = *out.mutable_devices();
  for (const DeviceIndex device : settings.devices) devices.add_devices(std::to_string(device));
  for (const std::string& name : settings.absent_devices) devices.add_devices(Printable(name));
  out.set_pool(static_cast<v1::PoolPolicy>(settings.pool));
  *out.mutable_max_cached_bytes() = mb::ToWire(settings.max_cached_bytes);
  out.set_max_cached_buffers(settings.max_cached_buffers);
  out.set_max_size_buckets(settings.max_size_buckets);
  *out.mutable_reclaim_at() = mb::ToWire(settings.reclaim_at);
  *out.mutable_allotment() = mb::ToWire(settings.allotment);
  *out.mutable_users() = AccountsToWire(settings.users);
  *out.mutable_groups() = AccountsToWire(settings.groups);
  out.set_as_default(settings.as_default);
  out.set_anyone(!settings.restricted && settings.users.empty() && settings.groups.empty());
  return wire;
}

v1::Refusal ToWire(const core::Refusal& refusal) {
  v1::Refusal wire;
  *wire.mutable_failure() = mb::ToWire(refusal.failure);
  wire.set_message(Printable(refusal.message));
  wire.set_failure_id(Raw(refusal.id));
  return wire;
}

v1::Segment ToWire(const core::GrantedCharge& charge,
                   const std::optional<device::SegmentHandle>& memory) {
  v1::Segment wire;
  wire.set_id(Raw(charge.id));
  wire.set_size_bytes(charge.size.count());
  if (!memory) return wire;
  if (memory->ipc_handle.empty()) {
    wire.set_ticket(Raw(charge.id));
  } else {
    wire.set_ipc_handle(memory->ipc_handle);
  }
  return wire;
}

v1::Notice ToWire(const core::Notice& notice) {
  v1::Notice wire;
  if (const auto* pressure = std::get_if<core::Pressure>(&notice)) {
    v1::Pressure& out = *wire.mutable_pressure();
    out.set_ask_id(Raw(pressure->ask));
    out.set_device(pressure->device);
    out.set_bytes(pressure->bytes.count());
    out.set_kind(static_cast<v1::PressureKind>(pressure->kind));
    out.set_answer_ms(pressure->answer_within / std::chrono::milliseconds(1));
    out.set_shortfall_bytes(pressure->shortfall.count());
  } else if (const auto* spill = std::get_if<core::Spill>(&notice)) {
    v1::Spill& out = *wire.mutable_spill();
    out.set_ask_id(Raw(spill->ask));
    out.set_device(spill->device);
    out.set_bytes(spill->bytes.count());
    out.set_most_bytes(spill->most.count());
    out.set_host_limit_bytes(spill->host_limit.count());
    out.set_even_if_busy(spill->even_if_busy);
    out.set_drain_ms(spill->drain / std::chrono::milliseconds(1));
  } else if (const auto* relief = std::get_if<core::Relief>(&notice)) {
    wire.mutable_relief()->set_device(relief->device);
  } else {
    wire.mutable_drop_kept_copies();
  }
  return wire;
}

v1::SuspendResponse ToWire(const core::Suspended& suspended) {
  v1::SuspendResponse wire;
  wire.set_job(suspended.job);
  for (const core::SuspendedProcess& process : suspended.processes) {
    v1::SuspendedProcess& out = *wire.add_processes();
    out.set_pid(process.pid);
    out.set_device(process.device);
    out.set_spilled_bytes(process.spilled.count());
    out.set_moved_bytes(process.moved.count());
    out.set_stayed_bytes(process.stayed.count());
    out.set_why_stayed(process.why_stayed);
  }
  return wire;
}

absl::StatusOr<core::SpillUpdate> FromWire(const v1::UpdateSpillRequest& wire,
                                           const core::Broker& broker) {
  constexpr int kMostMoves = 16;
  constexpr size_t kLongestReason = 200;
  if (wire.moves_size() > kMostMoves) {
    return absl::OutOfRangeError(absl::StrFormat("an update lists %d moves, and the limit is %d",
                                                 wire.moves_size(), kMostMoves));
  }
  core::SpillUpdate update{
      .movable = Bytes(wire.movable_bytes()),
      .spilled = Bytes(wire.spilled_bytes()),
      .host = Bytes(wire.host_bytes()),
      .kept = Bytes(wire.kept_bytes()),
      .exported = Bytes(wire.exported_bytes()),
      .why_unmovable = Printable(wire.why_unmovable().substr(0, kLongestReason)),
      .ask = AskId{wire.ask_id()},
      .outcome = v1::SpillOutcome_IsValid(wire.outcome())
                     ? static_cast<core::SpillOutcome>(wire.outcome())
                     : core::SpillOutcome::kFailed,
      .unmovable = Bytes(wire.unmovable_bytes()),
      .exiting = wire.exiting()};
  MB_ASSIGN_OR_RETURN(update.device, broker.FindDevice(wire.device()));
  if (wire.has_idle_ms()) update.idle = FromMilliseconds(wire.idle_ms());
  for (const v1::FinishedMove& move : wire.moves()) {
    update.moves.push_back({move.restore(), Bytes(move.bytes()),
                            std::min<uint64_t>(move.duration_ns(), Duration::max().count())});
  }
  return update;
}

Duration FromMilliseconds(uint64_t count) {
  constexpr uint64_t kMost = Duration::max() / std::chrono::milliseconds(1);
  if (count > kMost) return Duration::max();
  return std::chrono::milliseconds(count);
}

absl::StatusOr<core::AttachRequest> FromWire(const v1::AttachRequest& wire,
                                             const core::Broker& broker) {
  core::AttachRequest request{
      .domain = wire.domain(), .image = wire.image_id(), .id = RequestId{wire.request_id()}};
  MB_RETURN_IF_ERROR(ReadSize(wire.has_peak(), wire.peak(), request.peak));
  MB_ASSIGN_OR_RETURN(request.devices, FindDevices(wire.devices(), broker));
  if (wire.has_job()) {
    const v1::Job& in = wire.job();
    core::JobSpec& job = request.job.emplace();
    std::optional<SizeSpec> min;
    MB_RETURN_IF_ERROR(ReadSize(in.has_min(), in.min(), min));
    MB_RETURN_IF_ERROR(ReadSize(in.has_max(), in.max(), job.max));
    MB_RETURN_IF_ERROR(ReadSize(in.has_peak(), in.peak(), job.peak));
    std::optional<SizeSpec> allotment;
    MB_RETURN_IF_ERROR(ReadSize(in.has_allotment(), in.allotment(), allotment));
    job.min = min.value_or(SizeSpec());
    job.allotment = allotment.value_or(SizeSpec());
    if (in.has_priority()) job.priority = in.priority();
    job.bind_on_use = in.bind_on_use();
    job.former_name = in.former_name();
    job.no_spill = in.no_spill();
    job.name = in.name();
  }
  return request;
}

absl::StatusOr<core::DomainChange> FromWire(const v1::DomainSettings& wire,
                                            const core::Broker& broker) {
  core::DomainChange change;
  MB_RETURN_IF_ERROR(ReadSize(wire.has_min(), wire.min(), change.min));
  MB_RETURN_IF_ERROR(ReadSize(wire.has_max(), wire.max(), change.max));
  MB_RETURN_IF_ERROR(
      ReadSize(wire.has_max_cached_bytes(), wire.max_cached_bytes(), change.max_cached_bytes));
  MB_RETURN_IF_ERROR(ReadSize(wire.has_reclaim_at(), wire.reclaim_at(), change.reclaim_at));
  MB_RETURN_IF_ERROR(ReadSize(wire.has_allotment(), wire.allotment(), change.allotment));
  if (wire.has_priority()) change.priority = wire.priority();
  if (wire.has_max_cached_buffers()) change.max_cached_buffers = wire.max_cached_buffers();
  if (wire.has_max_size_buckets()) change.max_size_buckets = wire.max_size_buckets();
  MB_RETURN_IF_ERROR(ReadAccess(wire, change));
  if (wire.has_devices()) {
    MB_ASSIGN_OR_RETURN(change.devices, FindDevices(wire.devices().devices(), broker));
  }
  if (wire.kind() != v1::DOMAIN_KIND_UNSPECIFIED) {
    if (!v1::DomainKind_IsValid(wire.kind())) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%d is not a kind of domain; use QUERY or CACHE", wire.kind()));
    }
    change.kind = static_cast<DomainKind>(wire.kind());
  }
  if (wire.pool() != v1::POOL_POLICY_UNSPECIFIED) {
    if (!v1::PoolPolicy_IsValid(wire.pool())) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%d is not a pool policy; use BEST_FIT, FIRST_FIT or DIRECT", wire.pool()));
    }
    change.pool = static_cast<core::PoolPolicy>(wire.pool());
  }
  return change;
}

core::Subject FromWire(const v1::Subject& wire) {
  if (wire.has_pid()) return wire.pid();
  if (wire.has_domain()) return wire.domain();
  return {};
}

}  // namespace mb::server
