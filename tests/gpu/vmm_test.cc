// What only the vmm backing does: chunks that move, a daemon without a context, and equal pids.

#include <sys/resource.h>

#include <filesystem>

#include "absl/strings/match.h"
#include "client/memory/attempts.h"
#include "client/memory/buffer.h"
#include "tests/gpu/client.h"
#include "tests/support/gpu_test.h"

namespace mb::test {
namespace {

using memory::Chunk;
using memory::Protection;

size_t CountDescriptors(pid_t pid) {
  const std::filesystem::directory_iterator entries("/proc/" + std::to_string(pid) + "/fd");
  return std::distance(begin(entries), end(entries));
}

class VmmTest : public GpuTest {
 protected:
  void Connect(const TestDaemon& to) {
    client_ = memory::Client::Connect(to.socket(), {}, {}).value();
    mapper_ = client_->devices().Open(0).value();
  }

  std::vector<Chunk> Grow(const std::vector<Bytes>& sizes) {
    v1::AllocateRequest request = memory::AllocateOn(*client_, 0, memory::SegmentPurpose::kHeap);
    for (const Bytes size : sizes) request.add_chunk_bytes(size.count());
    request.set_count(sizes.size());
    v1::Grant grant;
    EXPECT_FALSE(memory::SendAllocate(*client_, request, {}, grant).value().has_value());
    return mapper_->Import(grant).value();
  }

  memory::AddressSpace& space() const { return mapper_->address_space(); }

  std::shared_ptr<memory::Client> client_;
  memory::Mapper* mapper_ = nullptr;
};

// Runs on the GPU, and on the host backend, which must behave alike.
class ChunkTest : public VmmTest, public testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (!ready()) return;
    daemon_ = on_host() ? &host_.emplace(DaemonOptions{.backing = BackingPolicy::kVmm})
                        : &StartDaemon("", BackingPolicy::kVmm);
    Connect(*daemon_);
  }

  static bool on_host() { return GetParam(); }
  static std::span<uint32_t> Words(std::byte* at, Bytes size) {
    return {reinterpret_cast<uint32_t*>(at), size.count() / sizeof(uint32_t)};
  }
  void Fill(std::byte* at, Bytes size, uint32_t seed) const {
    if (on_host()) return cli::FillPattern(Words(at, size), seed);
    gpu().Fill(at, size, seed);
    EXPECT_EQ(mapper_->Synchronize(), absl::OkStatus());
  }
  static uint64_t Mismatches(std::byte* at, Bytes size, uint32_t seed) {
    return on_host() ? cli::VerifyPattern(Words(at, size), seed) : gpu().Mismatches(at, size, seed);
  }

  std::optional<TestDaemon> host_;
  TestDaemon* daemon_ = nullptr;
};
INSTANTIATE_TEST_SUITE_P(On, ChunkTest, testing::Bool(),
                         [](const auto& test) { return test.param ? "Host" : "Cuda"; });

TEST_P(ChunkTest, ChunksFormOneRangeAndKeepTheirDataWhenTheyMoveWithoutTheDaemon) {
  std::byte* const base = space().Reserve(GiB(512)).value();
  const std::vector<Chunk> chunks = Grow({MiB(4), MiB(2), MiB(6)});
  ASSERT_EQ(space().Map(base, chunks, Protection::kReadWrite), absl::OkStatus());
  Fill(base, MiB(12), 1);
  EXPECT_EQ(Mismatches(base, MiB(12), 1), 0);
  Fill(base + MiB(4).count(), MiB(8), 2);

  daemon_->Signal(SIGSTOP);
  ASSERT_EQ(space().Unmap(base + MiB(4).count(), MiB(8)), absl::OkStatus());
  std::byte* const far = base + GiB(300).count();
  ASSERT_EQ(space().Map(far, std::span(chunks).subspan(1), Protection::kReadOnly),
            absl::OkStatus());
  EXPECT_EQ(Mismatches(far, MiB(8), 2), 0);
  EXPECT_EQ(Mismatches(base, MiB(4), 1), 0);
  daemon_->Signal(SIGCONT);

  EXPECT_EQ(space().Unmap(base, MiB(4)), absl::OkStatus());
  EXPECT_EQ(space().Unmap(far, MiB(8)), absl::OkStatus());
  EXPECT_EQ(daemon_->Held("default"), MiB(12));
  EXPECT_EQ(client_->ReleaseChunks(0, chunks), absl::OkStatus());
  EXPECT_EQ(daemon_->Held("default"), Bytes());
  EXPECT_EQ(space().Free(base, GiB(512)), absl::OkStatus());
}

TEST_P(ChunkTest, OneStepOfManyChunksNeedsFewDescriptors) {
  constexpr size_t kCount = 1100;
  const size_t open = CountDescriptors(getpid());
  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit tight{open + 64, usual.rlim_max};
  setrlimit(RLIMIT_NOFILE, &tight);
  const std::vector<Chunk> chunks = Grow(std::vector(kCount, MiB(2)));
  std::byte* const base = space().Reserve(MiB(2) * kCount).value();
  const absl::Status mapped = space().Map(base, chunks, Protection::kReadWrite);
  setrlimit(RLIMIT_NOFILE, &usual);
  ASSERT_EQ(mapped, absl::OkStatus());

  std::byte* const last = base + (MiB(2) * (kCount - 1)).count();
  Fill(last - KiB(4).count(), KiB(8), 3);
  EXPECT_EQ(Mismatches(last - KiB(4).count(), KiB(8), 3), 0);
  if (!on_host()) {
    EXPECT_LT(CountDescriptors(daemon_->pid()), 400);
  }
  EXPECT_EQ(space().Unmap(base, MiB(2) * kCount), absl::OkStatus());
  EXPECT_EQ(client_->ReleaseChunks(0, chunks), absl::OkStatus());
  EXPECT_EQ(daemon_->Held("default"), Bytes());
}

TEST_F(VmmTest, TheDaemonTakesNoContextAndCountsItsSegmentsOnce) {
  const auto free_on_device = [] {
    size_t free = 0;
    size_t total = 0;
    gpu().Check(gpu().driver().MemGetInfo(&free, &total));
    return Bytes(free);
  };
  const Bytes free_before = free_on_device();
  Connect(StartDaemon("", BackingPolicy::kVmm));
  const Bytes unmanaged_before = daemon().Device().unmanaged;
  const std::vector<Chunk> chunks = Grow({GiB(2)});
  std::byte* const base = space().Reserve(GiB(2)).value();
  ASSERT_EQ(space().Map(base, chunks, Protection::kReadWrite), absl::OkStatus());
  EXPECT_LT(free_before - free_on_device(), GiB(2) + MiB(64));

  // Its arrival shows that the daemon has taken another reading.
  GpuClient rogue(daemon().environment());
  rogue.Do("take", GiB(1));
  ASSERT_TRUE(Eventually([&] { return daemon().Device().unmanaged >= unmanaged_before + GiB(1); }));
  EXPECT_LT(daemon().Device().unmanaged, unmanaged_before + GiB(2));
  const std::string status = daemon().CliOutput({"status", "--json"});
  // The largest comes first. Neither the daemon nor this process is blamed for the chunk.
  EXPECT_EQ(JsonAt(status, "/devices/0/unmanaged/0/pid"), std::to_string(rogue.pid())) << status;

  ASSERT_EQ(space().Unmap(base, GiB(2)), absl::OkStatus());
  ASSERT_EQ(client_->ReleaseChunks(0, chunks), absl::OkStatus());
  rogue.Signal(SIGKILL);
  EXPECT_TRUE(Eventually([&] { return free_on_device() + MiB(64) > free_before; }));
}

TEST_F(VmmTest, NoWayOfFreeingUnmapsABufferUnderItsKernel) {
  Connect(StartDaemon("", BackingPolicy::kVmm));
  const GpuStream stream;
  for (const bool after_stream : {false, true}) {
    memory::Buffer buffer(memory::Allocation::Create(client_, 0, MiB(2), {}, false).value());
    gpu().SpinFill(buffer.allocation()->info().segment.base, MiB(2), 1,
                   std::chrono::milliseconds(100), stream.get());
    EXPECT_EQ(after_stream ? std::move(buffer).FreeAfter(stream.get()) : std::move(buffer).Free(),
              absl::OkStatus());
    ASSERT_TRUE(Eventually([&] { return daemon().Held("default").zero(); }));
    EXPECT_EQ(gpu().driver().StreamQuery(stream.get()), CUDA_SUCCESS);
  }
}

TEST_F(VmmTest, ChunksOutliveTheDaemon) {
  Connect(StartDaemon("", BackingPolicy::kVmm));
  const std::vector<Chunk> chunks = Grow({MiB(2), MiB(2)});
  std::byte* const base = space().Reserve(MiB(4)).value();
  daemon().Stop(SIGKILL);
  ASSERT_EQ(space().Map(base, chunks, Protection::kReadWrite), absl::OkStatus());
  gpu().Fill(base, MiB(4), 4);
  EXPECT_EQ(gpu().Mismatches(base, MiB(4), 4), 0);
  EXPECT_EQ(space().Unmap(base, MiB(4)), absl::OkStatus());
  for (const Chunk& chunk : chunks) EXPECT_EQ(space().Drop(chunk), absl::OkStatus());
}

// An ipc daemon, and clients that have its pid in a namespace of their own.
class EqualPidTest : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (!ready()) return;
    StartDaemon("", BackingPolicy::kIpc);
    if (const RunResult trial = RunProgram(WithDaemonsPid({"true"})); trial.exit_code != 0) {
      GTEST_SKIP() << "This test needs to make a PID namespace: " << trial.err;
    }
  }

  Arguments WithDaemonsPid(const Arguments& program) {
    Arguments line = {"unshare", "--pid", "--fork", "--kill-child", "--mount-proc"};
    if (getuid() != 0) line.emplace_back("--map-root-user");
    line.insert(line.end(), {TestProgram("with_pid"), std::to_string(daemon().pid())});
    line.insert(line.end(), program.begin(), program.end());
    return line;
  }
};

TEST_F(EqualPidTest, TheLibraryGetsVmmForBuffersAndHeaps) {
  GpuClient client(daemon().Spawn(WithDaemonsPid({TestProgram("gpu_client")})));
  client.Do("connect", "default");
  client.Do("allocate", MiB(8));
  client.Do("fill", 1);
  EXPECT_EQ(client.Ask("verify", 1), "0");
  EXPECT_EQ(client.Ask("burst", MiB(3), 4, KiB(64), 2), "0");
  client.Do("free");

  // The pool now has that segment, which is of no use to a client of the other backing.
  GpuClient neighbour(daemon().environment());
  neighbour.Do("connect", "default");
  neighbour.Do("allocate", MiB(8));
  EXPECT_EQ(neighbour.Ask("zero"), "yes");
}

TEST_F(EqualPidTest, AClientThatKnowsOnlyIpcIsToldTheCause) {
  Child example = daemon().Spawn(WithDaemonsPid(RawClientExample()));
  EXPECT_EQ(example.Wait(), 1);
  EXPECT_TRUE(
      absl::StrContains(example.err(), "both have the pid " + std::to_string(daemon().pid())))
      << example.err();
  EXPECT_EQ(daemon().Activity().size(), 0);
}

}  // namespace
}  // namespace mb::test
