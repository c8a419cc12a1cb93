// RMM's containers and Thrust's algorithms on brokered memory, with real kernels.

#include <rmm/device_buffer.hpp>

#include "membroker/adapters/rmm.hpp"
#include "tests/gpu/adapters_kernels.h"
#include "tests/support/gpu_test.h"

namespace mb::test {
namespace {

constexpr int kCount = 1 << 20;
constexpr uint64_t kBytes = kCount * sizeof(int64_t);

class AdaptersTest : public GpuTest {
 protected:
  void TearDown() override {
    if (ready()) rmm::mr::reset_current_device_resource();
  }

  membroker::Client Connect() {
    return membroker::Client::Connect({.socket = StartDaemon().socket()});
  }
};

TEST_F(AdaptersTest, RmmsContainersAndPolicyUseTheirStreamsJob) {
  const membroker::Client client = Connect();
  const GpuStream stream;
  membroker::RmmResource resource(client);
  rmm::mr::set_current_device_resource(resource);
  const membroker::Job job = resource.AddJob(client.StartJob({.max = 8 * kBytes}));
  const membroker::Route route = job.Attach(stream.get());

  EXPECT_EQ(SumWithRmm(kCount, stream.get()), int64_t{kCount} * (kCount - 1) / 2);
  // Two containers, and the policy's temporary memory.
  EXPECT_GT(job.heap().report().peak_used_bytes, 2 * kBytes);
  EXPECT_EQ(resource.default_job().heap().report().peak_used_bytes, 0U);
  EXPECT_THROW(SumWithRmm(5 * kCount, stream.get()), rmm::out_of_memory);
  EXPECT_EQ(job.heap().report().used_bytes, 0U);

  EXPECT_EQ(SumWithRmmVector(kCount), kCount);
  EXPECT_GT(resource.default_job().heap().report().peak_used_bytes, kBytes);
  resource.deallocate_sync(resource.allocate_sync(kBytes), kBytes);
  EXPECT_EQ(resource.default_job().heap().report().used_bytes, 0U);
}

TEST_F(AdaptersTest, AJobsLastBufferIsFreedOnABusyStreamAfterItsRouteHasGone) {
  const membroker::Client client = Connect();
  const GpuStream producer;
  const GpuStream consumer;
  const membroker::RmmResource resource(client);
  rmm::mr::set_current_device_resource(resource);
  membroker::Route route = resource.AddJob(client.StartJob()).Attach(producer.get());
  {
    rmm::device_buffer result(kBytes, Ref(producer.get()));
    route.Detach();
    result.set_stream(Ref(consumer.get()));
    gpu().SpinFill(result.data(), Bytes(kBytes), 1, std::chrono::milliseconds(100), consumer.get());
  }
  // The kernel would fault if its memory were unmapped under it.
  consumer.Synchronize();
  EXPECT_TRUE(Eventually([&] { return daemon().Device().clients.size() == 1; }));
}

TEST_F(AdaptersTest, ThrustsVectorAndTemporaryMemoryComeFromAHeap) {
  const membroker::Client client = Connect();
  const GpuStream stream;
  const membroker::Heap heap(client);
  const membroker::Member member = heap.Attach(stream.get());
  EXPECT_EQ(SumWithThrust(kCount, heap, stream.get()), kCount);
  EXPECT_GE(heap.report().peak_used_bytes, kBytes);
  EXPECT_GT(member.report().peak_used_bytes, 0U);
  EXPECT_EQ(heap.report().used_bytes, 0U);
}

}  // namespace
}  // namespace mb::test
