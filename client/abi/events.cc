// The C functions of membroker/events.h: reading the rings, and subscribing to failures.

#include "membroker/events.h"

#include <array>
#include <filesystem>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/abi/handles.h"
#include "client/abi/records.h"
#include "client/connection/failure_subscription.h"
#include "common/events/event_ring.h"

struct membroker_subscription {
  std::unique_ptr<mb::connection::FailureSubscription> records;
};

namespace mb::abi {
namespace {

constexpr size_t kFirstEventSize = offsetof(membroker_event, duration_ns);

// Opens the file for each use, so as to follow a daemon that has replaced it.
template <typename Use>
absl::Status WithRing(const membroker_client* client, int device, membroker_ring ring,
                      const Use& use) {
  MB_ASSIGN_OR_RETURN(const DeviceIndex index, IndexOf(client, device));
  if (ring != MEMBROKER_RING_FAILURES && ring != MEMBROKER_RING_ACTIVITY) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "there is no ring %d; give MEMBROKER_RING_FAILURES or MEMBROKER_RING_ACTIVITY", ring));
  }
  std::filesystem::path path = client->client->attachment()->connection()->path();
  path.replace_filename(RingFileName(RingKind{ring}, index));
  const auto no_fork = connection::HoldOffFork();
  MB_ASSIGN_OR_RETURN(const EventRing file, EventRing::Open(path));
  return use(file);
}

absl::Status CheckRecord(const membroker_event* event, const membroker_failure_info* failure) {
  if (event != nullptr) MB_RETURN_IF_ERROR(CheckReport(event, kFirstEventSize));
  return failure == nullptr ? absl::OkStatus() : CheckReport(failure);
}

absl::Status WriteRecord(const Event& record, membroker_event* event,
                         membroker_failure_info* failure) {
  if (event != nullptr) MB_RETURN_IF_ERROR(WriteReport(ToC(record), event, kFirstEventSize));
  if (failure == nullptr || !record.failure) return absl::OkStatus();
  return WriteReport(ToC(*record.failure), failure);
}

std::string EnumName(uint32_t type, uint32_t value) {
  switch (type) {
    case MEMBROKER_ENUM_DOMAIN_KIND:
      return Name(DomainKind{value});
    case MEMBROKER_ENUM_SOURCE:
      return Name(FailureSource{value});
    case MEMBROKER_ENUM_REASON:
      return Name(FailureReason{value});
    case MEMBROKER_ENUM_ACTION:
      return Name(FailureAction{value});
    case MEMBROKER_ENUM_EVENT_KIND:
      return Name(EventKind{value});
    case MEMBROKER_ENUM_RING:
      return Name(RingKind{value});
    case MEMBROKER_ENUM_READ_STATE:
      return Name(ReadState{value});
    default:
      return absl::StrFormat("unknown(%d)", value);
  }
}

}  // namespace
}  // namespace mb::abi

using mb::abi::Guard;

membroker_status membroker_ring_get_bounds(membroker_client* client, int device,
                                           membroker_ring ring, membroker_ring_bounds* bounds) {
  return Guard([&] {
    return mb::abi::WithRing(client, device, ring, [&](const mb::EventRing& file) {
      const mb::RingBounds now = file.bounds();
      return mb::abi::WriteReport({.capacity = now.capacity,
                                   .first_available = now.first_available.value_or(0),
                                   .next_sequence = now.next_sequence},
                                  bounds);
    });
  });
}

membroker_status membroker_ring_read(membroker_client* client, int device, membroker_ring ring,
                                     uint64_t sequence, membroker_read_state* state,
                                     membroker_event* event, membroker_failure_info* failure) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(state);
    MB_RETURN_IF_ERROR(mb::abi::CheckRecord(event, failure));
    return mb::abi::WithRing(client, device, ring, [&](const mb::EventRing& file) {
      const mb::RingRead read = file.Read(sequence);
      *state = mb::Raw(read.state);
      if (read.state != mb::ReadState::kAvailable) return absl::OkStatus();
      return mb::abi::WriteRecord(read.event, event, failure);
    });
  });
}

membroker_status membroker_subscription_open(membroker_client* client,
                                             membroker_subscription** subscription) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(client);
    MB_REQUIRE(subscription);
    MB_ASSIGN_OR_RETURN(auto records,
                        mb::connection::FailureSubscription::Open(client->client->attachment()));
    *subscription = new membroker_subscription{std::move(records)};
    return absl::OkStatus();
  });
}

membroker_status membroker_subscription_next(membroker_subscription* subscription, uint64_t wait_ns,
                                             membroker_event* event,
                                             membroker_failure_info* failure, uint64_t* lost) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(subscription);
    MB_REQUIRE(event);
    MB_RETURN_IF_ERROR(mb::abi::CheckRecord(event, failure));
    MB_ASSIGN_OR_RETURN(const auto next, subscription->records->Next(mb::abi::ToDuration(wait_ns)));
    if (lost != nullptr) *lost = next.lost;
    if (next.event) return mb::abi::WriteRecord(*next.event, event, failure);
    return mb::abi::WriteReport({}, event, mb::abi::kFirstEventSize);
  });
}

membroker_status membroker_subscription_cancel(membroker_subscription* subscription) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(subscription);
    subscription->records->Cancel();
    return absl::OkStatus();
  });
}

void membroker_subscription_close(membroker_subscription* subscription) {
  mb::abi::EndHandle(subscription, [](const membroker_subscription&) { return absl::OkStatus(); });
}

const char* membroker_enum_name(uint32_t type, uint32_t value) {
  thread_local std::array<char, 32> name;
  try {
    mb::abi::CopyText(mb::abi::EnumName(type, value), name);
    return name.data();
  } catch (...) {
    return "unknown";
  }
}
