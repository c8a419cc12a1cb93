#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/cli/rpc/admin_client.h"

// What the event rings still say of refusals and waits that are over.
namespace mb::cli {

// The lines of `membroker why` for the latest refusal of `subject` in the failure rings, or
// nothing. The rings outlast the daemon, unlike its fuller account of each refusal.
absl::StatusOr<std::string> DescribeRecordedRefusal(AdminClient& admin, const v1::Subject& subject);

// The lines of `membroker why` for the waits of `subject` that the activity rings still have, or
// nothing: the latest one that ended without a grant, and the longest one that ended in a grant.
absl::StatusOr<std::string> DescribeRecordedWaits(AdminClient& admin, const v1::Subject& subject);

// The full name of the job with this short name that was refused last, or else of the one that was
// active last. Empty if the rings have neither.
absl::StatusOr<std::string> FindRecordedJob(AdminClient& admin, const std::string& short_name);

}  // namespace mb::cli
