#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/clock.h"
#include "daemon/kubelet/units.h"

namespace mb::kubelet {

// What the kubelet lists. Its names hold only what a domain's name may, and no '/'.
struct Listing {
  // One container's units of one resource.
  struct Holder {
    std::string pod;
    std::string container;
    Units units;
  };

  std::set<std::string> pods;
  std::vector<Holder> holders;
};

// Units that the kubelet has given to a container, which it never names when it does so.
struct Lease {
  Units units;
  std::string container;       // Known once it is listed, which an init container never is.
  std::set<std::string> pods;  // Those that it may belong to.
  bool active = true;          // It should have a domain.
  bool started = false;        // Its container has started at least once.
  bool renew = false;          // Any domain and folder that it has must be replaced.
  bool seeks_pod = false;      // No listing has come since it was allocated.
  std::optional<Instant> missed_since;
};

// Follows which units are in use, from the kubelet's calls and listings. The kubelet never gives
// units back, and after a restart it may list nothing for as long as its API server is out of
// reach. So a lease that is missed only becomes inactive, and can return. It ends when its units
// are given out again.
// Invariant: no two leases overlap.
// Threads: one at a time.
class Leases {
 public:
  // A lease must be missed for `grace` to become inactive.
  explicit Leases(Duration grace) : grace_(grace) {}

  // By NameOf() their units.
  const std::map<std::string, Lease>& all() const { return leases_; }

  void OnAllocate(const Units& units);
  // A container is about to start. Init containers share units with the containers after them, and
  // only the one that runs has a lease.
  void OnStart(const Units& units);
  // `busy` names the leases whose domains have clients, which proves that their containers live.
  void OnListing(const Listing& listing, const std::set<std::string>& busy, Instant now);
  // Time without a listing proves nothing.
  void OnNoListing();
  void OnRenewed(const std::string& name) { leases_.at(name).renew = false; }

  // The stored form, which leaves out the times.
  std::string Encode() const;
  // Changes nothing if it fails.
  absl::Status Decode(const std::string& text);

 private:
  Lease* Find(const Units& units);
  Lease& Replace(Lease lease);
  void Match(const Listing::Holder& holder, std::set<std::string>& shown);
  std::set<std::string> TakeNewcomers(const Listing& listing);

  const Duration grace_;
  std::map<std::string, Lease> leases_;
  std::optional<std::set<std::string>> pods_;  // Of the latest listing.
  std::set<std::string> newcomers_;            // Those of them that the one before lacked.
};

}  // namespace mb::kubelet
