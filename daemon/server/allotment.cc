#include "daemon/server/allotment.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace mb::server {
namespace {

struct ResourceLimit {
  uint64_t each;
  uint64_t in_all;
  const char* what;
  const char* remedy;
};

// By Resource. The totals of the first two follow from the daemon's descriptors.
constexpr std::array<ResourceLimit, Amounts().size()> kResourceLimits = {{
    {8192, UINT64_MAX, "connections", "close some"},
    {8192, UINT64_MAX, "processes that have connected", "end some"},
    {8192, 32768, "open calls and streams", "let some end"},
    {64 << 20, 256 << 20, "bytes in open requests", "let some calls end"},
    {1024, 4096, "streams of events", "close some"},
    {32 << 20, 128 << 20, "bytes in clients' reports", "list fewer members"},
}};

// Three for a connection, and one to watch a process.
constexpr uint64_t kDescriptorsEach = 4;
constexpr uint64_t kMostRefusals = 8;

// A lease that points at nothing of its own, and only runs `release` at its end.
template <typename Release>
Lease MakeLease(std::shared_ptr<Allotment> allotment, Release release) {
  const void* address = allotment.get();
  return {address, [allotment = std::move(allotment), release](const void*) { release(); }};
}

}  // namespace

absl::StatusOr<Lease> Allotment::Take(Resource resource, uint64_t amount) {
  const auto index = static_cast<size_t>(resource);
  const ResourceLimit& limit = kResourceLimits[index];
  if (own_.used[index] + amount > own_.most[index]) {
    return absl::OutOfRangeError(absl::StrFormat("%s may have %d %s; %s", core::TenantName(tenant_),
                                                 own_.most[index], limit.what, limit.remedy));
  }
  if (all_ && all_->used[index] + amount > all_->most[index]) {
    return absl::OutOfRangeError(absl::StrFormat("all users together may have %d %s; %s",
                                                 all_->most[index], limit.what, limit.remedy));
  }
  own_.used[index] += amount;
  if (all_) all_->used[index] += amount;
  return MakeLease(shared_from_this(), [this, index, amount] {
    own_.used[index] -= amount;
    if (all_) all_->used[index] -= amount;
  });
}

Lease Allotment::TakeRefusal() {
  if (refusals_ == kMostRefusals) return nullptr;
  ++refusals_;
  return MakeLease(shared_from_this(), [this] { --refusals_; });
}

Allotments::Allotments(uint64_t descriptors) : all_users_(std::make_shared<Allotment::Total>()) {
  for (size_t index = 0; index < per_user_.size(); ++index) {
    per_user_[index] = kResourceLimits[index].each;
    all_users_->most[index] = kResourceLimits[index].in_all;
  }
  const uint64_t quarter = descriptors / kDescriptorsEach / 4;
  for (const Resource resource : {Resource::kConnections, Resource::kProcesses}) {
    const auto index = static_cast<size_t>(resource);
    per_user_[index] = std::min(per_user_[index], 2 * quarter);
    all_users_->most[index] = 3 * quarter;
  }
}

std::shared_ptr<Allotment> Allotments::Of(const core::Peer& peer) {
  if (tenants_.size() >= sweep_at_) {
    std::erase_if(tenants_, [](const auto& tenant) { return tenant.second.expired(); });
    sweep_at_ = 2 * tenants_.size() + 64;
  }
  const core::Tenant tenant = core::TenantOf(peer);
  std::weak_ptr<Allotment>& known = tenants_[tenant];
  if (std::shared_ptr<Allotment> allotment = known.lock()) return allotment;

  Amounts most = per_user_;
  for (size_t index = 0; peer.admin && index < most.size(); ++index) {
    most[index] = kResourceLimits[index].each;
  }
  auto allotment = std::make_shared<Allotment>(tenant, most, peer.admin ? nullptr : all_users_);
  known = allotment;
  return allotment;
}

}  // namespace mb::server
