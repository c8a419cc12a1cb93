// What a daemon with no `backing` setting gives each kind of memory, and when it makes a context.

#include <set>

#include "absl/strings/str_split.h"
#include "membroker/membroker.hpp"
#include "membroker/shared.hpp"
#include "tests/gpu/client.h"
#include "tests/support/gpu_test.h"

namespace mb::test {
namespace {

class DefaultBackingTest : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (ready()) StartDaemon("", BackingPolicy::kAuto);
  }

  bool DaemonHasContext() {
    if (on_stand_in()) {
      const auto calls = [&](const char* name) {
        return daemon().fake_cuda().Calls(daemon().pid(), name);
      };
      return calls("cuDevicePrimaryCtxRetain") > calls("cuDevicePrimaryCtxRelease_v2");
    }
    const RunResult list =
        RunProgram({"nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"});
    const std::set<std::string> pids = absl::StrSplit(list.out, '\n');
    EXPECT_TRUE(pids.contains(std::to_string(getpid()))) << "nvidia-smi lists: " << list.out;
    return pids.contains(std::to_string(daemon().pid()));
  }
};

TEST_F(DefaultBackingTest, ADaemonThatServesOnlyJobsUnderRunHasNoContext) {
  GpuClient job(daemon().SpawnCli({"run", "--max", "1G", "--", TestProgram("gpu_client")}));
  job.Do("take", MiB(64));
  EXPECT_GE(daemon().Held("default"), MiB(64));
  EXPECT_FALSE(DaemonHasContext());
}

TEST_F(DefaultBackingTest, OnlyAPlainBufferHasAnIpcHandleAndMakesTheContext) {
  const auto client = membroker::Client::Connect({.socket = daemon().socket()});
  const membroker::Heap heap(client);
  gpu().Fill(heap.Allocate(MiB(8).count(), nullptr), MiB(8), 1);
  const auto shared = membroker::SharedBuffer::Create(client, "x");
  gpu().Fill(shared.Allocate(MiB(2).count()), MiB(2), 2);
  shared.Seal();
  EXPECT_EQ(shared.info().read_only, 1);
  EXPECT_FALSE(DaemonHasContext());

  EXPECT_TRUE(client.Allocate(MiB(2).count()).ipc_handle().has_value());
  EXPECT_TRUE(DaemonHasContext());
}

TEST_F(DefaultBackingTest, TheContextEndsWithTheLastPlainBufferAndTakesNoOtherMemoryAlong) {
  const auto client = membroker::Client::Connect({.socket = daemon().socket()});
  for (const uint32_t seed : {1, 2}) {
    const std::string name = std::to_string(seed);
    membroker::Buffer plain = client.Allocate(MiB(2).count());
    {
      const auto shared = membroker::SharedBuffer::Create(client, name);
      gpu().Fill(shared.Allocate(MiB(2).count()), MiB(2), seed);
      shared.Seal({.keep = true});
    }
    plain.Free();
    EXPECT_TRUE(DaemonHasContext());
    client.TrimPool();
    EXPECT_TRUE(Eventually([&] { return !DaemonHasContext(); }));
    EXPECT_EQ(gpu().Mismatches(membroker::SharedBuffer::Open(client, name).data(), MiB(2), seed),
              0U);
  }
}

}  // namespace
}  // namespace mb::test
