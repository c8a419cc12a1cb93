// Shared buffers and charges on one GPU, across a restart of the daemon.

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <csignal>
#include <iostream>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/os/unix_socket.h"
#include "tests/gpu/client.h"
#include "tests/support/gpu_test.h"

namespace mb::test {
namespace {

// Plays systemd's descriptor store.
class DescriptorStore {
 public:
  DescriptorStore() {
    sockaddr_un address{.sun_family = AF_UNIX};
    path_.copy(address.sun_path, path_.size());
    EXPECT_EQ(bind(socket_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  }

  // Starts a daemon in place of `daemon`'s own, as systemd does.
  Child Launch(const TestDaemon& daemon) const {
    std::string script = "LISTEN_PID=$$ exec \"$@\"";
    std::string names;
    std::vector<UniqueFd> passed;
    for (const auto& [name, descriptor] : stored_) {
      passed.emplace_back(fcntl(descriptor.get(), F_DUPFD, 100));
      absl::StrAppend(&script, " ", passed.size() + 2, "<&", passed.back().get(), "-");
      absl::StrAppend(&names, names.empty() ? "" : ":", name);
    }
    Environment environment = {{"NOTIFY_SOCKET", path_},
                               {"CUDA_VISIBLE_DEVICES", Gpu::Get().uuid()}};
    if (!passed.empty()) {
      environment.insert(
          {{"LISTEN_FDS", std::to_string(passed.size())}, {"LISTEN_FDNAMES", names}});
    }
    Child process = daemon.Spawn({"bash", "-c", script, "bash", DaemonProgram(), "--socket",
                                  daemon.socket(), "--backing", "vmm"},
                                 {.environment = environment});
    EXPECT_TRUE(Eventually([&] { return ConnectUnix(daemon.socket(), SOCK_STREAM).ok(); }))
        << process.err();
    return process;
  }

  bool ComesToHold(size_t count) {
    return Eventually([&] {
      std::vector<char> buffer(4096);
      for (auto packet = ReceivePacket(socket_.get(), buffer); packet.ok();
           packet = ReceivePacket(socket_.get(), buffer)) {
        const std::string text(packet->bytes);
        const std::string name = text.substr(text.rfind('=') + 1);
        if (text.starts_with("FDSTORE=1\nFDPOLL=0\nFDNAME="))
          stored_[name] = std::move(packet->descriptor);
        if (text.starts_with("FDSTOREREMOVE=1\nFDNAME=")) stored_.erase(name);
      }
      return stored_.size() == count;
    });
  }

 private:
  TempDir folder_;
  std::string path_ = folder_.Path("notify");
  UniqueFd socket_{socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
  std::map<std::string, UniqueFd> stored_;
};

class GpuRestartTest : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (ready()) StartDaemon();
  }

  GpuClient Join() {
    GpuClient client(daemon().environment());
    client.Do("connect", "default");
    return client;
  }
  // Leaves the buffer unsealed.
  static void Fill(GpuClient& filler, const std::string& name, uint32_t seed) {
    ASSERT_EQ(filler.Ask("share", name), "won");
    filler.Do("back", MiB(64));
    filler.Do("fill", seed);
  }
  void ExpectReads(const std::string& name, uint32_t seed) {
    GpuClient reader = Join();
    ASSERT_EQ(reader.Ask("share", name), "opened") << daemon().Log();
    EXPECT_EQ(reader.Ask("verify", seed), "0");
    reader.Do("unshare");
  }
};

TEST_F(GpuRestartTest, RestoredMemoryStaysIntactAndIsNotCountedAgainAsUnmanaged) {
  const Bytes size = on_stand_in() ? MiB(256) : GiB(8);
  GpuClient holder = Join();
  holder.Do("allocate", size);
  holder.Do("fill", 1);
  ASSERT_EQ(holder.Ask("verify", 1), "0");
  holder.Signal(SIGSTOP);
  daemon().Restart();

  // The driver may take a moment to end the last daemon's context.
  const auto settled = [&] {
    const DeviceFigures device = daemon().Device();
    return device.held == size && device.unmanaged < Bytes(size.count() / 2);
  };
  EXPECT_TRUE(Eventually(settled));
  std::cout << daemon().CliOutput({"status"});
  holder.Signal(SIGCONT);
  EXPECT_EQ(holder.Ask("verify", 1), "0");
  holder.Do("free");
  EXPECT_EQ(daemon().Device().held, Bytes());
  EXPECT_EQ(daemon().Device().cached, Bytes());
}

TEST_F(GpuRestartTest, AVmmBufferSurvivesThroughAnyOfItsUsers) {
  if (TestHeapBacking() != Backing::kVmm) GTEST_SKIP() << "an IPC handle ends with its daemon";
  GpuClient creator = Join();
  Fill(creator, "x", 1);
  daemon().Restart();
  creator.Do("seal");
  GpuClient heir = Join();
  ASSERT_EQ(heir.Ask("share", "x"), "opened");
  creator.Do("unshare");
  for (int round = 0; round < 2; ++round) {
    daemon().Restart();
    ExpectReads("x", 1);
    EXPECT_EQ(daemon().Held("default"), MiB(64));
  }
  heir.Do("unshare");
  EXPECT_EQ(daemon().Held("default"), Bytes());
  if (on_stand_in()) {
    EXPECT_TRUE(Eventually([&] { return daemon().fake_cuda().Used(0) < MiB(64); }));
  }
}

TEST_F(GpuRestartTest, AnIpcBufferSaysThatItIsLostAndCanBeFilledAgain) {
  if (TestHeapBacking() != Backing::kIpc) GTEST_SKIP() << "a vmm buffer survives";
  GpuClient creator = Join();
  Fill(creator, "x", 1);
  creator.Do("seal");
  daemon().Restart();

  const RunResult get = daemon().Cli({"buffer", "get", "x", daemon().folder().Path("copy")});
  EXPECT_EQ(get.exit_code, 2);
  EXPECT_TRUE(absl::StrContains(get.err, "'x' can no longer be opened")) << get;
  EXPECT_TRUE(absl::StrContains(daemon().CliOutput({"buffer", "list"}), "lost"));
  GpuClient filler = Join();
  Fill(filler, "x", 2);
  filler.Do("seal");
  ExpectReads("x", 2);
  EXPECT_EQ(creator.Ask("verify", 1), "0");
  EXPECT_EQ(daemon().Held("default"), MiB(128));
  creator.Do("unshare");
  EXPECT_EQ(daemon().Held("default"), MiB(64));
}

TEST_F(GpuRestartTest, AKeptVmmBufferWithoutUsersSurvivesInTheDescriptorStore) {
  if (TestHeapBacking() != Backing::kVmm) GTEST_SKIP() << "an IPC handle ends with its daemon";
  daemon().Stop();
  DescriptorStore store;
  std::optional<Child> process(store.Launch(daemon()));
  const auto relaunch = [&] {
    process.reset();
    process.emplace(store.Launch(daemon()));
  };
  for (const uint32_t seed : {1, 2}) {
    GpuClient creator = Join();
    Fill(creator, std::to_string(seed), seed);
    creator.Do("seal", "keep");
    creator.Do("unshare");
  }
  ASSERT_TRUE(store.ComesToHold(2));
  relaunch();
  ExpectReads("1", 1);
  daemon().CliOutput({"buffer", "rm", "1"});
  ASSERT_TRUE(store.ComesToHold(1));
  relaunch();
  ExpectReads("2", 2);
  EXPECT_EQ(daemon().Held("default"), MiB(64));

  // Without the journal nobody could ever free it.
  process.reset();
  unlink((daemon().socket() + ".journal").c_str());
  relaunch();
  EXPECT_TRUE(store.ComesToHold(0));
}

}  // namespace
}  // namespace mb::test
