#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/core/domain_rules.h"
#include "daemon/core/saved.h"
#include "daemon/core/shelf.h"
#include "daemon/core/state.h"
#include "daemon/core/stock.h"

namespace mb::core {

struct Plan;

// The tree of domains and jobs. A change that cannot hold is refused whole.
class Domains {
 public:
  using Map = std::map<std::string, std::unique_ptr<Domain>>;

  Domains(World& world, Stock& stock, Shelf& shelf);

  absl::StatusOr<Domain*> Find(const std::string& name) const;
  // The domain that `peer` means by `wanted`. Empty means its listener's, else `users/NAME` if
  // users have domains of their own, else `default`.
  absl::StatusOr<Domain*> FindFor(const Peer& peer, const std::string& wanted);

  absl::StatusOr<Domain*> Set(const std::string& name, const DomainChange& change);
  absl::Status Remove(const std::string& name);
  absl::Status Freeze(const std::string& name, bool frozen);

  // Implemented in plan.cc.
  absl::Status Reconfigure(const Plan& plan);
  // Removes the retired domains whose last shared buffer has gone.
  void Sweep();

  absl::StatusOr<Domain*> MakeJob(Domain& parent, const JobSpec& job,
                                  const std::vector<DeviceIndex>& devices, const Peer& peer);
  // Removes `domain`, and then its ancestors, for as long as they are jobs or retired, with nobody
  // in them. The shared buffers of jobs pass to the first that stays.
  void Prune(Domain& domain);

  // Declares `peak` at `account_on(device)` for each of `devices` that `domain` may use.
  absl::Status Declare(Burster& burster, const Domain& domain, const SizeSpec& peak,
                       const std::vector<DeviceIndex>& devices,
                       absl::FunctionRef<Account&(DeviceIndex)> account_on) const;

  // Gives the domains that exist their old ids and generations, and makes the others again.
  // Implemented in restore.cc.
  void Restore(const Saved& saved);

  // The jobs that have lost their guarantee to an operator's change since the last call.
  std::vector<std::string> TakeOutrankedJobs() { return std::exchange(outranked_jobs_, {}); }

  const Map& all() const { return domains_; }
  const std::map<std::string, uint64_t>& generations() const { return generations_; }
  uint64_t jobs_made() const { return jobs_made_; }

 private:
  // Makes the peer's own domain if need be, and notes that it is this uid's.
  absl::StatusOr<Domain*> ClaimPersonal(const std::string& name, const Peer& peer);
  Domain& Create(Domain* parent, const std::string& name, DomainId id = {});
  Domain& Recreate(const DomainRecord& record);
  void TakeGeneration(Domain& domain);
  void Destroy(Domain& domain);
  // Gives `domain` these settings if they can hold, and else leaves it as it was.
  absl::Status Configure(Domain& domain, DomainSettings settings);
  void ApplyLimits(Domain& domain);
  absl::Status CheckTree(Domain& domain, Guarantees counted) const;
  // Ends the guarantees of jobs until the rest fit under every limit at, below and above
  // `siblings`. The lasting guarantees must fit by themselves.
  void OutrankJobs(const std::vector<Domain*>& siblings);
  void FitPools(Domain& domain);
  absl::Status CheckCount(size_t more) const;

  World& world_;
  Stock& stock_;
  Shelf& shelf_;
  Map domains_;
  std::map<std::string, uint64_t> generations_;  // The latest of each name that was removed.
  std::set<std::string> lingering_;              // Retired, and kept only by shared buffers.
  std::vector<std::string> outranked_jobs_;
  uint64_t jobs_made_ = 0;
};

}  // namespace mb::core
