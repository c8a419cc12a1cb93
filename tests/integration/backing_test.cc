// Backings on the wire, and the direct calls of the descriptor socket.

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "tests/integration/expect.h"
#include "tests/integration/raw_client.h"

namespace mb::test {
namespace {

using absl::StatusCode;

constexpr const char* kVmm = "backing: BACKING_VMM ";
constexpr const char* kExport = "cuMemExportToShareableHandle";

class VmmDaemon : public testing::Test {
 protected:
  FakeCuda& cuda() { return daemon_.fake_cuda(); }
  uint64_t Calls(const std::string& function) { return cuda().Calls(daemon_.pid(), function); }

  TestDaemon daemon_{{.backend = TestBackend::kFakeCuda, .backing = BackingPolicy::kVmm}};
  RawClient client_{daemon_, "default"};
};

TEST_F(VmmDaemon, MakesAContextOnlyForAClientThatKnowsOnlyIpc) {
  EXPECT_EQ(client_.Device().device().backing(), v1::BACKING_VMM);
  const v1::Segment chunk = client_.Allocate(MiB(4), kVmm).grant().segments(0);
  EXPECT_EQ(client_.Do("redeem", chunk.ticket()), "ok");
  ASSERT_TRUE(client_.Free(chunk.id(), "unmapped: true").ok());
  EXPECT_EQ(Calls("cuDevicePrimaryCtxRetain"), 0U);

  const v1::Segment segment = client_.Allocate(MiB(4)).grant().segments(0);
  EXPECT_EQ(segment.ipc_handle().size(), 64U);
  EXPECT_EQ(Calls("cuDevicePrimaryCtxRetain"), 1U);
  EXPECT_EQ(client_.Do("redeem", segment.id()), "denied ");
  EXPECT_EQ(client_.Domain("default").pool().hits(), 0U);

  EXPECT_EQ(client_.Do("redeem", client_.Hold(MiB(4), kVmm)), "ok");
  EXPECT_EQ(client_.Domain("default").pool().hits(), 1U);
  EXPECT_EQ(Calls(kExport), 1U) << "the pool's segment kept its descriptor";
}

TEST_F(VmmDaemon, GivesADescriptorOnlyToTheProcessThatHoldsTheSegment) {
  const uint64_t segment = client_.Hold(MiB(2), kVmm);
  EXPECT_EQ(RawClient(daemon_, "default").Do("redeem", segment), "denied ");
  ASSERT_TRUE(client_.Free(segment).ok());
  EXPECT_EQ(client_.Do("redeem", segment), "denied ");
  EXPECT_EQ(cuda().Allocations(), 0U);
}

TEST_F(VmmDaemon, AFailedExportIsNamedAndCanBeTriedAgain) {
  cuda().Fail(daemon_.pid(), kExport, CUDA_ERROR_UNKNOWN, /*nth=*/1, /*times=*/2);
  const uint64_t segment = client_.Hold(MiB(2), kVmm);
  EXPECT_TRUE(Mentions(client_.Do("redeem", segment), {kExport, "CUDA_ERROR_UNKNOWN"}));
  EXPECT_EQ(client_.Do("redeem", segment), "ok");
}

TEST_F(VmmDaemon, BadBackingsAndChunksAreNamedAndChangeNothing) {
  const auto fails = [&](const std::string& request, const std::string& part) {
    return FailsWith(client_.Try("Allocate", request), StatusCode::kInvalidArgument, {part});
  };
  EXPECT_TRUE(fails("size_bytes: 1 backing: 7", "backing 7"));
  EXPECT_TRUE(fails("size_bytes: 1 backing: BACKING_AUTO", "ask for ipc or vmm"));
  EXPECT_TRUE(fails("chunk_bytes: [0x200000, 4097]", "4097 bytes"));
  EXPECT_TRUE(fails("chunk_bytes: [0]", "0 bytes"));
  EXPECT_TRUE(fails("chunk_bytes: [0x200000] count: 2", "needs 2 chunks and lists 1"));
  EXPECT_TRUE(fails("chunk_bytes: [0x200000] lazy: true", "lazy"));
  EXPECT_EQ(client_.Held(), Bytes());
}

TEST(DeviceWithoutVmm, ServesOnlyIpcAndSaysSo) {
  DaemonOptions options{
      .backend = TestBackend::kFakeCuda,
      .environment = {{"MEMBROKER_FAKE_CUDA_FAIL", "cuDeviceGetAttribute:1:801:9"}},
      .backing = BackingPolicy::kAuto};
  const TestDaemon daemon(options);
  RawClient client(daemon, "default");
  EXPECT_FALSE(client.Device().device().has_vmm());
  EXPECT_TRUE(FailsWith(client.Try("Allocate", absl::StrCat(kVmm, "size_bytes: 1")),
                        StatusCode::kFailedPrecondition, {"device 0", "ask for ipc"}));

  options.backing = BackingPolicy::kVmm;
  try {
    const TestDaemon refused(options);
    ADD_FAILURE() << "the daemon started";
  } catch (const std::runtime_error& error) {
    EXPECT_TRUE(Mentions(error.what(), {"does not support the vmm backing", "--backing auto"}));
  }
}

class DirectCalls : public testing::Test {
 protected:
  void Send(const std::string& type, const std::string& bytes) {
    v1::DirectRequest call;
    call.set_type(type);
    call.set_request(bytes);
    client_.Do("send", 0, absl::BytesToHexString(call.SerializeAsString()));
  }
  void Send(const v1::AllocateRequest& request) {
    Send(request.GetTypeName(), request.SerializeAsString());
  }

  absl::StatusOr<v1::AllocateResponse> Receive() {
    v1::DirectResponse answer;
    EXPECT_TRUE(answer.ParseFromString(absl::HexStringToBytes(client_.Do("receive"))));
    if (answer.code() != 0) return absl::Status(StatusCode(answer.code()), answer.message());
    v1::AllocateResponse response;
    EXPECT_TRUE(response.ParseFromString(answer.response()));
    return response;
  }

  v1::AllocateRequest Request(Bytes size) {
    v1::AllocateRequest request;
    request.set_client_id(client_.id());
    request.set_size_bytes(size.count());
    request.mutable_attempt()->set_wait_ms(600'000);
    return request;
  }
  bool WaitersBecome(int count) {
    return Eventually([&] { return other_.Device().waiters_size() == count; });
  }

  TestDaemon daemon_{{.backend = TestBackend::kFakeCuda, .backing = BackingPolicy::kIpc}};
  RawClient client_{daemon_, "default"};
  RawClient other_{daemon_, "default"};
};

TEST_F(DirectCalls, WaitLikeAnyOtherAndLeaveTheQueueWhenTheConnectionCloses) {
  const uint64_t segment = other_.Hold(GiB(6));
  Send(Request(GiB(4)));
  ASSERT_TRUE(WaitersBecome(1));
  client_.Do("hang_up");
  ASSERT_TRUE(WaitersBecome(0));

  Send(Request(GiB(4)));
  ASSERT_TRUE(WaitersBecome(1));
  ASSERT_TRUE(other_.Free(segment).ok());
  EXPECT_EQ(Bytes(Receive().value().grant().segments(0).size_bytes()), GiB(4));
}

TEST_F(DirectCalls, AConnectionCarriesOneAtATime) {
  other_.Hold(GiB(6));
  Send(Request(GiB(4)));
  ASSERT_TRUE(WaitersBecome(1));
  Send(Request(MiB(2)));
  EXPECT_EQ(client_.Do("receive"), "closed");
  EXPECT_TRUE(WaitersBecome(0));
  EXPECT_EQ(other_.Held(), GiB(6));
}

TEST_F(DirectCalls, MeetTheSameChecksAndOutliveTheirErrors) {
  v1::AllocateRequest borrowed = Request(MiB(2));
  borrowed.set_client_id(other_.id());
  Send(borrowed);
  EXPECT_TRUE(FailsWith(Receive().status(), StatusCode::kNotFound, {"has no client"}));
  Send("membroker.v1.SetDomainRequest", "");
  EXPECT_TRUE(FailsWith(Receive().status(), StatusCode::kUnimplemented, {"SetDomain", "gRPC"}));
  Send("membroker.v1.FreeRequest", "\xff");
  EXPECT_TRUE(FailsWith(Receive().status(), StatusCode::kInvalidArgument, {"FreeRequest"}));
  Send(Request(MiB(2)));
  EXPECT_TRUE(Receive().value().has_grant());
}

TEST_F(DirectCalls, AResponseTooLongForAPacketIsRepeatedOverGrpc) {
  v1::AllocateRequest request = Request(MiB(2));
  request.set_request_id(5);
  request.set_count(900);
  Send(request);
  EXPECT_TRUE(FailsWith(Receive().status(), StatusCode::kUnimplemented, {"gRPC"}));
  EXPECT_EQ(client_.Allocate(MiB(2), "request_id: 5 count: 900").grant().segments_size(), 900);
  EXPECT_EQ(other_.Held(), MiB(1800));
}

}  // namespace
}  // namespace mb::test
