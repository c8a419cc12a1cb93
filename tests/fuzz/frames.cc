// What a client sends on a gRPC connection, as the call meter reads it.

#include <memory>
#include <string>
#include <vector>

#include "daemon/server/rpc/call_meter.h"
#include "tests/fuzz/target.h"

namespace mb::fuzz {
namespace {

constexpr server::ResourceAmounts kFewCalls = {0, 0, 3, 64 << 10, 0, 0};

// What gRPC and then the client get when the input arrives in pieces of `step` bytes.
std::string Metered(std::string_view input, size_t step) {
  const auto quota =
      std::make_shared<server::ResourceQuota>(core::QuotaOwner(), kFewCalls, nullptr);
  std::string passed;
  {
    server::CallMeter meter(quota, [](const std::vector<server::QuotaLease>& /*leases*/) {});
    meter.FromServer(std::string_view("\0\0\0\4\0\0\0\0\0", 9));  // Its settings.
    meter.FromClient("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    for (size_t at = 0; at < input.size(); at += step) meter.FromClient(input.substr(at, step));
    passed = meter.to_server() + meter.to_client();
    meter.OnClosed();
  }
  RequireOk(quota->Take(server::ServerResource::kCalls, kFewCalls[2]).status());
  RequireOk(quota->Take(server::ServerResource::kRequestBytes, kFewCalls[3]).status());
  return passed;
}

}  // namespace

void Try(std::string_view input) {
  const std::string whole = Metered(input, input.size());
  for (const size_t step : {1, 7}) {
    Require(Metered(input, step) == whole, "how the bytes are split up makes no difference");
  }
}

}  // namespace mb::fuzz
