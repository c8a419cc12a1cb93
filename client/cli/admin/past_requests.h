#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/cli/rpc/admin_client.h"

// What the event rings still say of refusals and waits that are over.
namespace mb::cli {

// The lines of `membroker why` for a `subject` that does not wait now, or nothing: its longest
// waits since its latest refusal, and then that refusal. `refusal` is the daemon's own account of
// it. If that is empty, the shorter one from the failure rings is used, which outlast the daemon.
absl::StatusOr<std::string> DescribePast(AdminClient& admin, const v1::Subject& subject,
                                         std::string refusal);

// A clause that says how far back the activity rings go. Empty if they have lost nothing.
absl::StatusOr<std::string> DescribeReachOfRecords(AdminClient& admin);

// The full name of the job with this short name that was refused last, or else of the one that was
// active last. Empty if the rings have neither.
absl::StatusOr<std::string> FindRecordedJob(AdminClient& admin, const std::string& short_name);

}  // namespace mb::cli
