#include "client/abi/records.h"

#include <algorithm>

namespace mb::abi {
namespace {

static_assert(kMaxDomainName < MEMBROKER_NAME_CAPACITY);

// Copies a field that was observed, and sets its bit.
template <typename Value, typename Field>
void Put(const std::optional<Value>& value, Field& field, uint32_t& present, uint32_t bit) {
  if (!value) return;
  present |= bit;
  if constexpr (std::is_same_v<Value, Bytes>) {
    field = value->count();
  } else {
    field = static_cast<Field>(*value);
  }
}

}  // namespace

void CopyText(std::string_view text, std::span<char> out) {
  size_t size = std::min(text.size(), out.size() - 1);
  const auto continues = [&] { return (static_cast<unsigned char>(text[size]) & 0xc0U) == 0x80; };
  while (size > 0 && size < text.size() && continues()) --size;
  out[text.copy(out.data(), size)] = '\0';
}

membroker_failure_info ToC(const FailureInfo& failure) {
  membroker_failure_info c{.struct_size = sizeof c,
                           .device_index = failure.device,
                           .source = Raw(failure.source),
                           .reason = Raw(failure.reason),
                           .requested_bytes = failure.requested.count(),
                           .callback_attempt = failure.callback_attempt,
                           .trim_retry_count = failure.trim_retry_count};
  if (const auto& domain = failure.allocation_domain) {
    c.present |= MEMBROKER_FAILURE_HAS_DOMAIN;
    c.domain_kind = Raw(domain->kind);
    c.domain_id = Raw(domain->id);
    c.domain_generation = domain->generation;
    CopyText(domain->name, c.domain);
    Put(domain->member_id, c.member_id, c.present, MEMBROKER_FAILURE_HAS_MEMBER);
  }
  if (const auto& usage = failure.pool_usage) {
    c.present |= MEMBROKER_FAILURE_HAS_POOL_USAGE;
    c.pool_reserved_current_bytes = usage->reserved_current.count();
    c.pool_reserved_high_bytes = usage->reserved_high.count();
    c.pool_used_current_bytes = usage->used_current.count();
    c.pool_used_high_bytes = usage->used_high.count();
  }
  Put(failure.limit, c.limit_bytes, c.present, MEMBROKER_FAILURE_HAS_LIMIT);
  Put(failure.shortfall, c.shortfall_bytes, c.present, MEMBROKER_FAILURE_HAS_SHORTFALL);
  return c;
}

membroker_event ToC(const Event& event) {
  membroker_event c{.struct_size = sizeof c,
                    .sequence = event.sequence,
                    .kind = Raw(event.kind),
                    .device_index = event.device};
  CopyText(event.domain, c.domain);
  if (event.failure) c.present |= MEMBROKER_EVENT_HAS_FAILURE;
  Put(event.monotonic_ns, c.monotonic_ns, c.present, MEMBROKER_EVENT_HAS_MONOTONIC_TIME);
  Put(event.wall_ns, c.wall_ns, c.present, MEMBROKER_EVENT_HAS_WALL_TIME);
  Put(event.pid, c.pid, c.present, MEMBROKER_EVENT_HAS_PID);
  Put(event.uid, c.uid, c.present, MEMBROKER_EVENT_HAS_UID);
  Put(event.client, c.client_id, c.present, MEMBROKER_EVENT_HAS_CLIENT);
  Put(event.generation, c.generation, c.present, MEMBROKER_EVENT_HAS_GENERATION);
  Put(event.bytes, c.bytes, c.present, MEMBROKER_EVENT_HAS_BYTES);
  Put(event.held, c.held_bytes, c.present, MEMBROKER_EVENT_HAS_HELD_BYTES);
  Put(event.charge, c.charge_id, c.present, MEMBROKER_EVENT_HAS_CHARGE);
  Put(event.actor_pid, c.actor_pid, c.present, MEMBROKER_EVENT_HAS_ACTOR_PID);
  Put(event.actor_uid, c.actor_uid, c.present, MEMBROKER_EVENT_HAS_ACTOR_UID);
  Put(event.action, c.action, c.present, MEMBROKER_EVENT_HAS_ACTION);
  Put(event.callback_generation, c.callback_generation, c.present,
      MEMBROKER_EVENT_HAS_CALLBACK_GENERATION);
  Put(event.duration_ns, c.duration_ns, c.present, MEMBROKER_EVENT_HAS_DURATION);
  return c;
}

}  // namespace mb::abi
