// Each of the daemon's calls into the driver fails in turn.

#include "tests/support/fault_sweep.h"

#include <csignal>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/integration/expect.h"
#include "tests/integration/raw_client.h"
#include "tests/support/backing_calls.h"

namespace mb::test {
namespace {

// Allocates, maps, pools, reuses and frees, and ends with a client that dies holding memory. It
// goes on after an error, and returns the text of each.
std::vector<std::string> UseDaemon(const TestDaemon& daemon, RawClient& observer) {
  std::vector<std::string> errors;
  RawClient client(daemon, "default");
  const auto check = [&](const absl::Status& status) {
    if (!status.ok()) errors.emplace_back(status.message());
  };
  const auto allocate = [&](Bytes size, const std::string& more) {
    std::string ids;
    const auto answer = client.Next<v1::AllocateResponse>(client.StartAllocate(size, more));
    check(answer.status());
    if (!answer.ok()) return ids;
    if (answer->has_refusal()) errors.push_back(answer->refusal().message());
    for (const v1::Segment& segment : answer->grant().segments()) {
      absl::StrAppend(&ids, "ids: ", segment.id(), " ");
      const std::string mapped = segment.has_ticket() ? client.Do("redeem", segment.id()) : "ok";
      if (mapped != "ok") errors.push_back(mapped);
    }
    return ids;
  };
  check(client.Try("Free", allocate(MiB(4), "count: 2") + "unmapped: true"));
  check(client.Try("Free", allocate(MiB(4), "")));
  allocate(MiB(16), "");
  client.process().Signal(SIGKILL);
  EXPECT_TRUE(Eventually([&] { return observer.Device().clients_size() == 1; }));
  check(observer.Try("TrimPool"));
  return errors;
}

class DaemonSweep : public testing::Test {
 protected:
  // With `fault` from its start, if that is not empty.
  static DaemonOptions Options(const FakeCuda& cuda, const std::string& fault) {
    DaemonOptions options{.backend = TestBackend::kCuda,
                          .config = "[daemon]\nactivity_ring = 64\nfailure_ring = 64\n",
                          .environment = cuda.environment()};
    if (!fault.empty()) options.environment["MEMBROKER_FAKE_CUDA_FAIL"] = fault;
    return options;
  }

  // Whatever the driver still has is quarantined, and nothing else is held.
  static void ExpectBalance(const FakeCuda& cuda, RawClient& observer) {
    v1::DeviceStatus device;
    EXPECT_TRUE(Eventually([&] {
      device = observer.Device();
      return Bytes(device.quarantined_bytes()) == cuda.Used(0);
    })) << FormatBytes(cuda.Used(0))
        << " is in use: " << device.ShortDebugString();
    EXPECT_EQ(device.held_bytes(), device.quarantined_bytes());
    EXPECT_EQ(device.cached_bytes(), 0U);
    EXPECT_EQ(device.domains(0).held_bytes(), 0U);
    EXPECT_EQ(device.held_bytes() + device.unmanaged_bytes() + device.free_bytes(),
              device.device().total_bytes());
  }

  static void ExpectService(RawClient& observer) {
    EXPECT_EQ(observer.Device().unhealthy(), "");
    const uint64_t segment = observer.Hold(MiB(2));
    if (TestBacking() == Backing::kVmm) {
      EXPECT_EQ(observer.Do("redeem", segment), "ok");
    }
  }

  // One call fails, counting from the daemon's start.
  static void SweepOnce(const std::string& calls, int result,
                        const std::vector<std::string>& expected) {
    SweepFaults(
        [&](uint64_t nth) -> FaultRound {
          FakeCuda cuda({GiB(8)});
          std::optional<TestDaemon> daemon;
          try {
            daemon.emplace(Options(cuda, absl::StrCat(calls, ":", nth, ":", result)));
          } catch (const std::runtime_error& error) {
            const std::string failed = cuda.TakeFailed(/*any process*/ 0);
            EXPECT_TRUE(Mentions(error.what(), {"membrokerd: ", failed + " failed with CUDA_"}));
            return {failed};
          }
          RawClient observer(*daemon, "default");
          const std::vector<std::string> errors = UseDaemon(*daemon, observer);
          ExpectBalance(cuda, observer);
          const uint64_t made = cuda.Calls(daemon->pid(), calls);
          cuda.ClearFaults();
          const std::string failed = cuda.TakeFailed(daemon->pid());
          for (const std::string& error : errors) {
            EXPECT_TRUE(Mentions(error, {failed + " failed with CUDA_"}));
          }
          if (failed.empty() || absl::StartsWith(failed, "nvml")) {
            EXPECT_EQ(errors.size(), 0U);
          }
          ExpectService(observer);
          EXPECT_EQ(daemon->Stop(), 0) << daemon->Log();
          return {failed, made};
        },
        expected);
  }

  const BackingCalls calls_ = DriverCalls();
};

TEST_F(DaemonSweep, AnyOneDriverCallMayFail) {
  SweepOnce("cu*", CUDA_ERROR_UNKNOWN,
            {"cuInit", "cuDeviceTotalMem", calls_.create, calls_.share, calls_.release});
}

TEST_F(DaemonSweep, AnyOneAllocationMayFindTheDriverFull) {
  SweepOnce(calls_.create, CUDA_ERROR_OUT_OF_MEMORY, {calls_.create});
}

TEST_F(DaemonSweep, AnyOneNvmlCallMayFailWithoutAClientNoticing) {
  SweepOnce("nvml*", 999,
            {"nvmlInit", "nvmlDeviceGetHandleByUUID", "nvmlDeviceGetMemoryInfo",
             "nvmlDeviceGetComputeRunningProcesses"});
}

// So the calls that would undo a failed one fail too.
TEST_F(DaemonSweep, TheDriverMayFailForGoodAtAnyCall) {
  SweepFaults(
      [](uint64_t nth) -> FaultRound {
        FakeCuda cuda({GiB(8)});
        TestDaemon daemon(Options(cuda, ""));
        RawClient observer(daemon, "default");
        cuda.Fail(daemon.pid(), "cu*", CUDA_ERROR_UNKNOWN, nth, FakeCuda::kForever);
        const uint64_t before = cuda.Calls(daemon.pid(), "cu*");
        for (const std::string& error : UseDaemon(daemon, observer)) {
          EXPECT_TRUE(Mentions(error, {"failed with CUDA_ERROR_UNKNOWN"}));
        }
        ExpectBalance(cuda, observer);
        const uint64_t made = cuda.Calls(daemon.pid(), "cu*") - before;
        const std::string failed = cuda.TakeFailed(daemon.pid());
        if (!failed.empty()) {
          EXPECT_EQ(observer.Allocate(MiB(2)).refusal().failure().reason(),
                    v1::FAILURE_REASON_UNHEALTHY);
        }
        EXPECT_EQ(daemon.Stop(), 0) << daemon.Log();
        return {failed, made};
      },
      {});
}

}  // namespace
}  // namespace mb::test
