#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"
#include "common/base/size_spec.h"

// How GPUs are cut into the units that the kubelet counts, and what some units amount to.
namespace mb::kubelet {

// Every container's domain is a child of this one, and the plugin owns all of its children.
inline constexpr const char* kRootDomain = "kube";
// The kubelet takes all of a resource's units in one message.
inline constexpr uint32_t kMaxUnits = 4096;

// The node's settings.
struct Terms {
  Bytes unit = GiB(1);
  std::optional<Bytes> context;  // By default what the daemon expects.
  SizeSpec burst;
};

// A domain on one GPU, other than a job.
struct Tenant {
  std::string name;
  Bytes min;
  Bytes max = Bytes::Unlimited();

  bool operator==(const Tenant&) const = default;
};

struct Gpu {
  uint32_t index = 0;
  std::string uuid;
  bool real = true;  // Else it is of the host backend.
  Bytes total;
  Bytes budget;
  std::string unhealthy;
  std::vector<Tenant> tenants;  // Sorted by name.
};

// Ids such as "GPU-5fd2::1024M-17". They state their size, so that a running container keeps its
// share when the node's unit changes.
using Units = std::set<std::string>;

// The units that fit in the budget beside the guarantees of the node's other domains. The root
// domain's cap and devices bound them too.
std::vector<std::string> UnitsOf(const Gpu& gpu, const Terms& terms);

bool IsUnit(const std::string& id);
bool Overlap(const Units& a, const Units& b);

// `count` units, `required` among them, from the GPU that has the fewest available and still
// enough. None if no GPU has.
std::vector<std::string> ChooseUnits(const Units& available, const Units& required, size_t count);

// What a container gets for its units.
struct Share {
  std::string gpu;
  bool real = true;
  Bytes min;
  Bytes max;
};

// Refuses units of several GPUs or of an unknown one, and too few to cover a context.
absl::StatusOr<Share> ShareOf(const Units& units, const std::vector<Gpu>& gpus, const Terms& terms);

// A name for a file, which differs between any two sets that do not overlap. `units` is not empty.
std::string NameOf(const Units& units);

}  // namespace mb::kubelet
