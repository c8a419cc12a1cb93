// The C functions of membroker/pool.h: a client's usage, and its domain's pool at the daemon.

#include "membroker/pool.h"

#include "client/abi/handles.h"

struct membroker_hold {
  std::shared_ptr<mb::connection::ClientAttachment> attachment;
  uint64_t id;
};

namespace {

namespace v1 = mb::v1;
using mb::abi::Guard;
using mb::abi::WriteReport;

// Sends a request that names nothing but a device.
template <typename Request, typename Response>
absl::StatusOr<Response> AskAbout(const membroker_client* client, int device) {
  MB_ASSIGN_OR_RETURN(const mb::DeviceIndex index, mb::abi::IndexOf(client, device));
  Request request;
  request.set_device(client->client->devices().info(index).uuid());
  return client->client->attachment()->Call<Response>(request);
}

constexpr auto kGetUsage = AskAbout<v1::GetUsageRequest, v1::GetUsageResponse>;
constexpr auto kTrimPool = AskAbout<v1::TrimPoolRequest, v1::TrimPoolResponse>;
constexpr auto kBeginHold = AskAbout<v1::BeginHoldRequest, v1::BeginHoldResponse>;

membroker_pool_report ToC(const v1::PoolReport& pool) {
  return {.policy = static_cast<membroker_pool_policy>(pool.policy()),
          .max_cached_bytes = pool.max_cached_bytes(),
          .max_cached_buffers = pool.max_cached_buffers(),
          .max_size_buckets = pool.max_size_buckets(),
          .reclaim_at_bytes =
              pool.has_reclaim_at_bytes() ? pool.reclaim_at_bytes() : MEMBROKER_UNLIMITED,
          .cached_buffers = pool.cached_buffers(),
          .cached_bytes = pool.cached_bytes(),
          .cached_size_buckets = pool.cached_size_buckets(),
          .deferred_buffers = pool.deferred_buffers(),
          .deferred_bytes = pool.deferred_bytes(),
          .reuse_holds = pool.reuse_holds(),
          .peak_cached_buffers = pool.peak_cached_buffers(),
          .peak_cached_bytes = pool.peak_cached_bytes(),
          .peak_cached_size_buckets = pool.peak_cached_size_buckets(),
          .peak_deferred_buffers = pool.peak_deferred_buffers(),
          .peak_deferred_bytes = pool.peak_deferred_bytes(),
          .evicted_buffers = pool.evicted_buffers(),
          .rejected_buffers = pool.rejected_buffers(),
          .metadata_failures = pool.metadata_failures(),
          .hits = pool.hits(),
          .misses = pool.misses(),
          .allocations = pool.allocations(),
          .in_use_bytes = pool.in_use_bytes(),
          .padding_bytes = pool.padding_bytes(),
          .reserved_bytes = pool.reserved_bytes(),
          .pages = pool.pages(),
          .peak_reserved_bytes = pool.peak_reserved_bytes(),
          .peak_pages = pool.peak_pages(),
          .peak_live_bytes = pool.peak_live_bytes(),
          .unmapped_pages = pool.unmapped_pages(),
          .largest_allocation_bytes = pool.largest_allocation_bytes()};
}

}  // namespace

membroker_status membroker_client_get_usage(membroker_client* client, int device,
                                            membroker_usage* usage) {
  return Guard([&]() -> absl::Status {
    MB_ASSIGN_OR_RETURN(const v1::GetUsageResponse response, kGetUsage(client, device));
    return WriteReport({.held_bytes = response.held_bytes(),
                        .peak_bytes = response.peak_bytes(),
                        .limit_bytes = response.limit_bytes(),
                        .free_bytes = response.free_bytes(),
                        .domain_used_bytes = response.domain_used_bytes(),
                        .domain_peak_bytes = response.domain_peak_bytes(),
                        .job_waited_ns = response.job_waited_ms() * 1'000'000,
                        .job_bypass_bytes = response.job_bypass_bytes(),
                        .capacity_bytes = response.has_capacity_bytes() ? response.capacity_bytes()
                                                                        : response.limit_bytes(),
                        .job_spills = response.job_spills(),
                        .job_spilled_ns = response.job_spilled_ms() * 1'000'000},
                       usage, offsetof(membroker_usage, job_bypass_bytes));
  });
}

membroker_status membroker_pool_get_report(membroker_client* client, int device,
                                           membroker_pool_report* report) {
  return Guard([&]() -> absl::Status {
    MB_ASSIGN_OR_RETURN(const v1::GetUsageResponse response, kGetUsage(client, device));
    return WriteReport(ToC(response.pool()), report);
  });
}

membroker_status membroker_pool_trim(membroker_client* client, int device,
                                     uint64_t* released_bytes) {
  return Guard([&]() -> absl::Status {
    MB_ASSIGN_OR_RETURN(const v1::TrimPoolResponse response, kTrimPool(client, device));
    if (released_bytes != nullptr) *released_bytes = response.released_bytes();
    return absl::OkStatus();
  });
}

membroker_status membroker_hold_begin(membroker_client* client, int device, membroker_hold** hold) {
  return Guard([&]() -> absl::Status {
    MB_REQUIRE(hold);
    MB_ASSIGN_OR_RETURN(const v1::BeginHoldResponse response, kBeginHold(client, device));
    *hold = new membroker_hold{client->client->attachment(), response.hold_id()};
    return absl::OkStatus();
  });
}

membroker_status membroker_hold_end(membroker_hold* hold) {
  return mb::abi::EndHandle(hold, [](const membroker_hold& own) {
    v1::EndHoldRequest request;
    request.set_hold_id(own.id);
    return own.attachment->GiveBack<v1::EndHoldResponse>(request);
  });
}
