#include "daemon/kubelet/leases.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/text.h"

namespace mb::kubelet {
namespace {

constexpr const char* kLeasesHeader = "membroker leases 1";
constexpr std::array<std::pair<const char*, bool Lease::*>, 4> kLeaseFlags = {{
    {"active", &Lease::active},
    {"started", &Lease::started},
    {"renew", &Lease::renew},
    {"seeks_pod", &Lease::needs_pod},
}};

// A line is four fields between tabs: flags, container, pods and units.
std::optional<Lease> DecodeLease(const std::string& line) {
  const std::vector<std::string> fields = absl::StrSplit(line, '\t');
  if (fields.size() != 4) return std::nullopt;
  const auto words = [](const std::string& field) -> std::set<std::string> {
    return absl::StrSplit(field, ' ', absl::SkipEmpty());
  };
  Lease lease{.units = words(fields[3]), .container = fields[1], .pods = words(fields[2])};
  std::set<std::string> flags = words(fields[0]);
  for (const auto& [word, flag] : kLeaseFlags) lease.*flag = flags.erase(word) > 0;
  const bool valid = flags.empty() && !lease.units.empty() &&
                     std::all_of(lease.units.begin(), lease.units.end(), IsUnit);
  return valid ? std::optional(lease) : std::nullopt;
}

}  // namespace

void Leases::OnAllocate(const Units& units) {
  Replace({.units = units, .renew = true, .needs_pod = true});
}

void Leases::OnStart(const Units& units) {
  Lease* lease = Find(units);
  if (lease == nullptr) {
    // Since Allocate has ended other pods' leases on these units, any that is left is of this pod.
    Lease next{.units = units};
    for (const auto& [name, other] : leases_) {
      if (!Overlap(other.units, units)) continue;
      next.pods.insert(other.pods.begin(), other.pods.end());
      next.needs_pod |= other.needs_pod;
    }
    lease = &Replace(std::move(next));
  }
  // The domain from Allocate is nameless and unused, so this is the moment to name it.
  if (!std::exchange(lease->started, true)) lease->renew = true;
  lease->active = true;
  lease->missed_since.reset();
}

void Leases::OnListing(const PodListing& listing, const std::set<std::string>& busy, Instant now) {
  const std::set<std::string> new_pods = TakeNewPods(listing);
  for (auto& [name, lease] : leases_) {
    if (std::exchange(lease.needs_pod, false)) lease.pods = new_pods;
  }
  std::set<std::string> shown;
  for (const PodListing::Assignment& assignment : listing.assignments) Match(assignment, shown);

  for (auto& [name, lease] : leases_) {
    const bool pod_lives = lease.container.empty() && Overlap(lease.pods, listing.pods);
    if (shown.contains(name) || pod_lives || busy.contains(name)) {
      lease.active = true;
      lease.missed_since.reset();
      continue;
    }
    if (!lease.missed_since) lease.missed_since = now;
    if (now - *lease.missed_since >= grace_) lease.active = false;
  }
}

void Leases::OnNoListing() {
  for (auto& [name, lease] : leases_) lease.missed_since.reset();
}

std::string Leases::Encode() const {
  std::string text = absl::StrFormat("%s\n", kLeasesHeader);
  for (const auto& [name, lease] : leases_) {
    std::vector<std::string> flags;
    for (const auto& [word, flag] : kLeaseFlags) {
      if (lease.*flag) flags.emplace_back(word);
    }
    absl::StrAppendFormat(&text, "%s\t%s\t%s\t%s\n", absl::StrJoin(flags, " "), lease.container,
                          absl::StrJoin(lease.pods, " "), absl::StrJoin(lease.units, " "));
  }
  return text;
}

absl::Status Leases::Decode(const std::string& text) {
  const std::vector<std::string> lines = absl::StrSplit(text, '\n');
  if (lines.front() != kLeasesHeader) {
    return absl::DataLossError(
        absl::StrFormat("it starts with %s rather than '%s'", Quote(lines.front()), kLeasesHeader));
  }
  if (!lines.back().empty()) return absl::DataLossError("it is cut short");
  std::map<std::string, Lease> leases;
  Units taken;
  for (size_t line = 1; line + 1 < lines.size(); ++line) {
    const std::optional<Lease> lease = DecodeLease(lines[line]);
    if (!lease || Overlap(taken, lease->units)) {
      return absl::DataLossError(absl::StrFormat("its line %d is damaged", line + 1));
    }
    taken.insert(lease->units.begin(), lease->units.end());
    leases.emplace(LeaseNameOf(lease->units), *lease);
  }
  leases_ = std::move(leases);
  return absl::OkStatus();
}

Lease* Leases::Find(const Units& units) {
  const auto found = leases_.find(LeaseNameOf(units));
  return found != leases_.end() && found->second.units == units ? &found->second : nullptr;
}

Lease& Leases::Replace(Lease lease) {
  std::erase_if(leases_,
                [&](const auto& other) { return Overlap(other.second.units, lease.units); });
  const std::string name = LeaseNameOf(lease.units);
  return leases_.emplace(name, std::move(lease)).first->second;
}

void Leases::Match(const PodListing::Assignment& assignment, std::set<std::string>& shown) {
  Lease* lease = Find(assignment.units);
  if (lease == nullptr) {
    bool waits_its_turn = false;
    for (auto& [name, other] : leases_) {
      if (!other.active || !Overlap(other.units, assignment.units)) continue;
      waits_its_turn = true;
      if (other.container.empty()) other.pods = {assignment.pod};
    }
    if (waits_its_turn) return;
    // The container may be running, so its folder and any domain must stay.
    lease = &Replace({.units = assignment.units});
  }
  lease->container = assignment.container;
  lease->pods = {assignment.pod};
  shown.insert(LeaseNameOf(assignment.units));
}

// A pod whose only units are an init container's is listed without any. The kubelet lists it from
// just before it calls Allocate, so it is new in this listing or the one before.
std::set<std::string> Leases::TakeNewPods(const PodListing& listing) {
  std::set<std::string> recent = std::exchange(new_pods_, {});
  for (const std::string& pod : listing.pods) {
    if (pods_ && !pods_->contains(pod)) new_pods_.insert(pod);
  }
  pods_ = listing.pods;
  recent.insert(new_pods_.begin(), new_pods_.end());
  for (const PodListing::Assignment& assignment : listing.assignments) recent.erase(assignment.pod);
  return recent;
}

}  // namespace mb::kubelet
