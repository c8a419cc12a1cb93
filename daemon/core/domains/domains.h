#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/core/memory/segment_cache.h"
#include "daemon/core/memory/shared_buffer_table.h"
#include "daemon/core/model/core_state.h"
#include "daemon/core/model/domain_rules.h"
#include "daemon/core/model/journal_state.h"

namespace mb::core {

struct DesiredConfig;

// Owns the tree of domains and jobs. It makes, changes and removes them, and keeps their limits in
// the ledger in step with their settings. A change that is not valid is refused as a whole.
class Domains {
 public:
  using Map = std::map<std::string, std::unique_ptr<Domain>>;

  Domains(CoreState& state, SegmentCache& segment_cache, SharedBufferTable& buffer_table);

  absl::StatusOr<Domain*> Find(const std::string& name) const;
  // The domain that `peer` means by `wanted`. Empty means its listener's, else the one from
  // FindListedDefault(), else `users/NAME` if users have domains of their own, else `default`.
  absl::StatusOr<Domain*> FindFor(const Peer& peer, const std::string& wanted);

  absl::StatusOr<Domain*> Set(const std::string& name, const DomainChange& change);
  absl::Status Remove(const std::string& name);
  absl::Status Freeze(const std::string& name, bool frozen);

  // Puts all of `config` in force. This and CurrentConfig() are implemented in desired_config.cc.
  absl::Status Reconfigure(const DesiredConfig& config);
  // The configuration that would make today's domains again. There must be no jobs.
  DesiredConfig CurrentConfig() const;
  // Removes the retired domains whose last shared buffer has gone.
  void RemoveUnusedRetired();

  // A job with an allotment is made only once, and found from then on.
  absl::StatusOr<Domain*> MakeJob(Domain& parent, const JobSpec& job,
                                  const std::vector<DeviceIndex>& devices, const Peer& peer);
  // Removes `domain` if it is a job or is retired, and nobody is in it. Then does the same for its
  // ancestors. A removed job's shared buffers pass to the first ancestor that stays.
  void Prune(Domain& domain);

  // Declares `peak` at `account_on(device)` for each of `devices` that `domain` may use.
  absl::Status Declare(Burster& burster, const Domain& domain, const SizeSpec& peak,
                       const std::vector<DeviceIndex>& devices,
                       absl::FunctionRef<Account&(DeviceIndex)> account_on) const;

  // Gives the domains that exist their old ids and generations, and makes the others again.
  // Implemented in restore.cc.
  void Restore(const JournalState& saved);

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
  // Gives `domain` these settings if they are valid, and else leaves it as it was.
  absl::Status Configure(Domain& domain, DomainSettings settings);
  void ApplyLimits(Domain& domain);
  absl::Status CheckTree(Domain& domain, Guarantees counted) const;
  // Takes the guarantees from jobs until the remaining ones fit under every limit at, below and
  // above `siblings`. The guarantees of configured domains must fit by themselves.
  void OutrankJobs(const std::vector<Domain*>& siblings);
  void FitPools(Domain& domain);
  absl::Status CheckCount(size_t more) const;

  CoreState& state_;
  SegmentCache& segment_cache_;
  SharedBufferTable& buffer_table_;
  Map domains_;
  std::map<std::string, uint64_t> generations_;  // The latest of each name that was removed.
  std::set<std::string> kept_by_buffers_;        // Retired, and kept only by shared buffers.
  std::vector<std::string> outranked_jobs_;
  uint64_t jobs_made_ = 0;
};

}  // namespace mb::core
