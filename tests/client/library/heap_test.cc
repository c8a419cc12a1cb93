// What a heap asks of the daemon, and the trace that it records.

#include <cstddef>

#include "tests/client/library/fixture.h"

namespace mb::test {
namespace {

using LibraryHeapTest = LibraryTest;

TEST_F(LibraryHeapTest, AGrowthThatHasAFallbackTakesNoMoreRpcsThanAnother) {
  const membroker::Heap heap(Connect());
  const membroker::Member member = heap.Attach(nullptr);
  const auto rpcs_to_allocate = [&](uint64_t size) {
    const uint64_t before = membroker_rpc_count();
    member.Allocate(size);
    return membroker_rpc_count() - before;
  };
  const uint64_t first = rpcs_to_allocate(8_MiB);
  member.Free(member.Allocate(8_MiB));
  EXPECT_EQ(rpcs_to_allocate(1_KiB), first);
  EXPECT_LE(rpcs_to_allocate(200_MiB), first + 1) << "an idle segment may go back first";
}

TEST_F(LibraryHeapTest, ThePoolNeverPadsItsSegments) {
  const Client client = Connect("pooled");
  client.Allocate(150_MiB).Free();
  const membroker::Heap heap(client);
  heap.Allocate(100_MiB, nullptr);
  EXPECT_EQ(Held("pooled"), 100_MiB);
}

TEST_F(LibraryHeapTest, WhatItOutgrowsLeavesTheDeviceAndWhatItTrimsIsPooled) {
  const Client client = Connect("pooled");
  const membroker::Heap heap(client);
  const membroker::Member member = heap.Attach(nullptr);
  for (const uint64_t size : {20_MiB, 40_MiB, 100_MiB}) member.Free(member.Allocate(size));
  EXPECT_EQ(client.GetPoolReport().peak_reserved_bytes, 100_MiB);
  EXPECT_EQ(heap.Trim(100_MiB), 100_MiB);
  EXPECT_EQ(client.GetPoolReport().cached_bytes, 100_MiB);
}

TEST_F(LibraryHeapTest, AReportOfTheFirstReleaseIsFilledWithoutItsNewerFields) {
  const membroker::Heap heap(Connect());
  heap.Allocate(1, nullptr);
  membroker_heap_report report{.struct_size = offsetof(membroker_heap_report, moves), .moves = 7};
  ASSERT_EQ(membroker_heap_get_report(heap.get(), &report), MEMBROKER_OK);
  EXPECT_EQ(report.growths, 1);
  EXPECT_EQ(report.moves, 7);
}

TEST_F(LibraryHeapTest, TheEnvironmentRecordsAHeapThatLastsUntilTheExit) {
  const std::string stem = daemon_.folder().Path("trace-");
  Actor other(daemon_, "capped", {.environment = {{"MEMBROKER_TRACE", stem + "%p.csv"}}});
  const std::string path = stem + std::to_string(other.pid()) + ".csv";
  ASSERT_EQ(other.Do("block", 1000), "ok");
  ASSERT_EQ(other.Do("free-block"), "ok");
  other.CloseInput();
  ASSERT_EQ(other.Wait(), 0);
  EXPECT_EQ(ReadFile(path), "op,id,bytes,stream\nalloc,1,1000,0\nfree,1,1000,0\n");
}

TEST_F(LibraryHeapTest, ATraceThatCannotBeWrittenIsAnErrorThatNamesIt) {
  const std::string path = daemon_.folder().Path("missing/trace.csv");
  Actor other(daemon_, "capped", {.environment = {{"MEMBROKER_TRACE", path}}});
  EXPECT_TRUE(Mentions(other.Do("block", 1000), "MEMBROKER_TRACE"));
  const membroker::Heap heap(Connect());
  EXPECT_TRUE(Mentions(Thrown([&] { heap.StartRecording(path); }).what(), path));
}

}  // namespace
}  // namespace mb::test
