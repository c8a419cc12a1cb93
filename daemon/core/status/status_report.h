#pragma once

#include "daemon/core/api/reports.h"

namespace membroker::v1 {
class GetStatusResponse;
class PoolReport;
}  // namespace membroker::v1

// Fills the protobuf messages behind `membroker status` and the metrics from the core's live state.
// It changes and decides nothing. status_report.cc is the only file of the core that includes
// protobuf's headers, which are slow to compile.
namespace mb::core {

class Clients;
class Domains;
class WaitQueue;
struct CoreState;

// As Broker::FillStatus.
void FillStatusReport(const CoreState& state, const Domains& domains, const Clients& clients,
                      const WaitQueue& queue, membroker::v1::GetStatusResponse& out);

void FillPoolReport(const PoolReport& pool, membroker::v1::PoolReport& out);

}  // namespace mb::core
