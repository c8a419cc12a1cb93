#include "proto/convert.h"

#include "common/base/text.h"

namespace mb {
namespace {

template <typename T, typename Value>
std::optional<T> If(bool present, Value value) {
  return present ? std::optional(static_cast<T>(value)) : std::nullopt;
}

}  // namespace

v1::FailureInfo ToWire(const FailureInfo& failure) {
  v1::FailureInfo wire;
  wire.set_device(failure.device);
  wire.set_source(static_cast<v1::FailureSource>(failure.source));
  wire.set_reason(static_cast<v1::FailureReason>(failure.reason));
  wire.set_requested_bytes(failure.requested.count());
  wire.set_callback_attempt(failure.callback_attempt);
  wire.set_trim_retry_count(failure.trim_retry_count);
  if (const auto& owner = failure.allocation_domain) {
    v1::AllocationDomain& out = *wire.mutable_allocation_domain();
    out.set_kind(static_cast<v1::DomainKind>(owner->kind));
    out.set_domain_id(Raw(owner->id));
    out.set_generation(owner->generation);
    if (owner->member_id) out.set_member_id(*owner->member_id);
    out.set_name(Printable(owner->name));
  }
  if (const auto& usage = failure.pool_usage) {
    v1::PoolUsage& out = *wire.mutable_pool_usage();
    out.set_reserved_current_bytes(usage->reserved_current.count());
    out.set_reserved_high_bytes(usage->reserved_high.count());
    out.set_used_current_bytes(usage->used_current.count());
    out.set_used_high_bytes(usage->used_high.count());
  }
  if (failure.limit) wire.set_limit_bytes(failure.limit->count());
  if (failure.shortfall) wire.set_shortfall_bytes(failure.shortfall->count());
  return wire;
}

FailureInfo FromWire(const v1::FailureInfo& wire) {
  FailureInfo failure{.device = wire.device(),
                      .source = static_cast<FailureSource>(wire.source()),
                      .reason = static_cast<FailureReason>(wire.reason()),
                      .requested = Bytes(wire.requested_bytes()),
                      .callback_attempt = wire.callback_attempt(),
                      .trim_retry_count = wire.trim_retry_count(),
                      .limit = If<Bytes>(wire.has_limit_bytes(), wire.limit_bytes()),
                      .shortfall = If<Bytes>(wire.has_shortfall_bytes(), wire.shortfall_bytes())};
  if (wire.has_allocation_domain()) {
    const v1::AllocationDomain& owner = wire.allocation_domain();
    failure.allocation_domain = {
        static_cast<DomainKind>(owner.kind()), DomainId{owner.domain_id()}, owner.generation(),
        If<uint64_t>(owner.has_member_id(), owner.member_id()), owner.name()};
  }
  if (wire.has_pool_usage()) {
    const v1::PoolUsage& usage = wire.pool_usage();
    failure.pool_usage = {Bytes(usage.reserved_current_bytes()), Bytes(usage.reserved_high_bytes()),
                          Bytes(usage.used_current_bytes()), Bytes(usage.used_high_bytes())};
  }
  return failure;
}

v1::Event ToWire(const Event& event) {
  v1::Event wire;
  wire.set_sequence(event.sequence);
  wire.set_kind(static_cast<v1::EventKind>(event.kind));
  wire.set_device(event.device);
  if (event.monotonic_ns) wire.set_monotonic_ns(*event.monotonic_ns);
  if (event.wall_ns) wire.set_wall_ns(*event.wall_ns);
  if (event.pid) wire.set_pid(*event.pid);
  if (event.uid) wire.set_uid(*event.uid);
  if (event.client) wire.set_client_id(Raw(*event.client));
  wire.set_domain(Printable(event.domain));
  if (event.generation) wire.set_generation(*event.generation);
  if (event.bytes) wire.set_bytes(event.bytes->count());
  if (event.held) wire.set_held_bytes(event.held->count());
  if (event.charge) wire.set_charge_id(Raw(*event.charge));
  if (event.actor_pid) wire.set_actor_pid(*event.actor_pid);
  if (event.actor_uid) wire.set_actor_uid(*event.actor_uid);
  if (event.failure) *wire.mutable_failure() = ToWire(*event.failure);
  if (event.action) wire.set_action(static_cast<v1::FailureAction>(*event.action));
  if (event.callback_generation) wire.set_callback_generation(*event.callback_generation);
  for (const Bytes held : event.enclosing_held) wire.add_enclosing_held_bytes(held.count());
  if (event.waited_ns) wire.set_waited_ns(*event.waited_ns);
  if (event.grant_ns) wire.set_grant_ns(*event.grant_ns);
  if (event.duration_ns) wire.set_duration_ns(*event.duration_ns);
  if (!event.wait_cause.empty()) wire.set_wait_cause(Printable(event.wait_cause));
  return wire;
}

Event FromWire(const v1::Event& wire) {
  return {.sequence = wire.sequence(),
          .kind = static_cast<EventKind>(wire.kind()),
          .device = wire.device(),
          .monotonic_ns = If<uint64_t>(wire.has_monotonic_ns(), wire.monotonic_ns()),
          .wall_ns = If<uint64_t>(wire.has_wall_ns(), wire.wall_ns()),
          .pid = If<uint32_t>(wire.has_pid(), wire.pid()),
          .uid = If<uint32_t>(wire.has_uid(), wire.uid()),
          .client = If<ClientId>(wire.has_client_id(), wire.client_id()),
          .domain = wire.domain(),
          .generation = If<uint64_t>(wire.has_generation(), wire.generation()),
          .bytes = If<Bytes>(wire.has_bytes(), wire.bytes()),
          .held = If<Bytes>(wire.has_held_bytes(), wire.held_bytes()),
          .charge = If<ChargeId>(wire.has_charge_id(), wire.charge_id()),
          .actor_pid = If<uint32_t>(wire.has_actor_pid(), wire.actor_pid()),
          .actor_uid = If<uint32_t>(wire.has_actor_uid(), wire.actor_uid()),
          .failure = wire.has_failure() ? std::optional(FromWire(wire.failure())) : std::nullopt,
          .action = If<FailureAction>(wire.has_action(), wire.action()),
          .callback_generation =
              If<uint64_t>(wire.has_callback_generation(), wire.callback_generation()),
          .enclosing_held = std::vector<Bytes>(wire.enclosing_held_bytes().begin(),
                                               wire.enclosing_held_bytes().end()),
          .waited_ns = If<uint64_t>(wire.has_waited_ns(), wire.waited_ns()),
          .grant_ns = If<uint64_t>(wire.has_grant_ns(), wire.grant_ns()),
          .duration_ns = If<uint64_t>(wire.has_duration_ns(), wire.duration_ns()),
          .wait_cause = wire.wait_cause()};
}

v1::Size ToWire(const SizeSpec& size) {
  v1::Size wire;
  if (size.is_share()) {
    wire.set_millionths(size.millionths());
  } else {
    wire.set_bytes(size.Resolve(Bytes()).count());
  }
  return wire;
}

SizeSpec FromWire(const v1::Size& wire) {
  return wire.has_millionths() ? SizeSpec::Share(wire.millionths()) : SizeSpec(Bytes(wire.bytes()));
}

}  // namespace mb
