// The device plugin's file of leases.

#include "daemon/kubelet/leases.h"

#include "tests/fuzz/target.h"

namespace mb::fuzz {

void Try(std::string_view input) {
  kubelet::Leases leases(Duration::zero());
  if (const absl::Status read = leases.Decode(std::string(input)); !read.ok()) {
    Require(leases.all().empty(), "a damaged file changes nothing");
    return RequireClear(read);
  }
  kubelet::Leases again(Duration::zero());
  RequireOk(again.Decode(leases.Encode()));
  Require(again.Encode() == leases.Encode(), "leases read as they were written");

  const kubelet::Gpu gpu{.uuid = "A", .total = GiB(8), .budget = GiB(8)};
  for (const auto& [name, lease] : leases.all()) {
    kubelet::LimitsOf(lease.units, {gpu}, {}).IgnoreError();
    again.OnStart(lease.units);
  }
}

}  // namespace mb::fuzz
