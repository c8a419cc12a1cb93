// Real processes sharing named buffers on one GPU.

#include <algorithm>
#include <csignal>
#include <deque>
#include <future>
#include <iostream>

#include "membroker/membroker.hpp"
#include "tests/gpu/client.h"
#include "tests/support/gpu_test.h"

namespace mb::test {
namespace {

using membroker::SharedBuffer;

class SharedTest : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (!ready()) return;
    StartDaemon();
    own_ = membroker::Client::Connect({.socket = daemon().socket()});
  }

  GpuClient& Start() { return clients_.emplace_back(daemon().environment()); }
  GpuClient& Join() {
    GpuClient& client = Start();
    client.Do("connect", "default");
    return client;
  }

  membroker::Client own_;
  std::deque<GpuClient> clients_;
};

TEST_F(SharedTest, AReaderKeepsIntactDataAndTheChargeAfterTheCreatorLetsGo) {
  GpuClient& creator = Join();
  ASSERT_EQ(creator.Ask("share", "x"), "won");
  creator.Do("back", MiB(64));
  creator.Do("spin", 1, 50);
  creator.Do("seal");
  SharedBuffer reader = SharedBuffer::Open(own_, "x");
  EXPECT_EQ(reader.info().read_only, TestHeapBacking() == Backing::kVmm ? 1 : 0);
  SharedBuffer twice = SharedBuffer::Open(own_, "x");
  EXPECT_EQ(twice.data(), reader.data());
  twice.Close();

  creator.Do("unshare");
  creator.Do("allocate", MiB(64));
  creator.Do("fill", 2);
  EXPECT_EQ(creator.Ask("verify", 2), "0");
  creator.Do("free");
  EXPECT_EQ(gpu().Mismatches(reader.data(), MiB(64), 1), 0);
  EXPECT_EQ(daemon().Held("default"), MiB(64));
  reader.Close();
  EXPECT_EQ(daemon().Held("default"), Bytes());
}

TEST_F(SharedTest, SixteenRacersCauseOneFillThoughTheFirstFillerIsKilled) {
  for (int i = 0; i < 16; ++i) Start().Send("connect", "default");
  for (GpuClient& racer : clients_) ASSERT_EQ(racer.ReadLine(), "ok") << racer.err();
  for (GpuClient& racer : clients_) racer.Send("share", "x");
  const auto filler = [&](uint32_t waiters) -> GpuClient& {
    std::vector<membroker::SharedEntry> list;
    EXPECT_TRUE(Eventually([&] {
      list = SharedBuffer::List(own_);
      return !list.empty() && list[0].waiters == waiters;
    }));
    const auto pid = static_cast<pid_t>(list.at(0).pids.at(0));
    GpuClient& winner = *std::find_if(clients_.begin(), clients_.end(),
                                      [&](const GpuClient& racer) { return racer.pid() == pid; });
    EXPECT_EQ(winner.ReadLine(), "won");
    winner.Do("back", MiB(32));
    EXPECT_EQ(winner.Ask("zero"), "yes");
    return winner;
  };

  GpuClient& first = filler(15);
  first.Do("spin", 1, 20'000);
  first.Signal(SIGKILL);
  GpuClient& second = filler(14);
  second.Do("fill", 2);
  second.Do("seal");
  for (GpuClient& racer : clients_) {
    if (&racer == &first || &racer == &second) continue;
    ASSERT_EQ(racer.ReadLine(), "opened") << racer.err();
    EXPECT_EQ(racer.Ask("verify", 2), "0");
  }
  EXPECT_EQ(daemon().Held("default"), MiB(32));
  EXPECT_EQ(SharedBuffer::List(own_).at(0).pids.size(), 15);
  clients_.clear();
  EXPECT_TRUE(Eventually([&] { return daemon().Device().held.zero(); }));
}

TEST_F(SharedTest, NobodyOpensItBeforeTheStreamHasFilledIt) {
  GpuClient& reader = Join();
  const GpuStream stream;
  const SharedBuffer buffer = SharedBuffer::Create(own_, "x");
  void* data = buffer.Allocate(MiB(8).count());
  {
    GpuGraph capture(stream.get());
    EXPECT_THROW(buffer.Seal({.stream = stream.get()}), membroker::Error);
    capture.End();
  }
  gpu().Fill(data, MiB(8), 1, stream.get());
  stream.Synchronize();
  StreamBlock block(stream.get());
  gpu().Fill(data, MiB(8), 2, stream.get());
  auto sealing = std::async(std::launch::async, [&] { buffer.Seal({.stream = stream.get()}); });
  reader.Send("share", "x");
  EXPECT_TRUE(Eventually([&] { return SharedBuffer::List(own_).at(0).waiters == 1; }));
  EXPECT_EQ(sealing.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);

  block.Release();
  sealing.get();
  EXPECT_EQ(buffer.info().read_only, TestHeapBacking() == Backing::kVmm ? 1 : 0);
  EXPECT_EQ(gpu().Mismatches(data, MiB(8), 2), 0);
  EXPECT_EQ(reader.ReadLine(), "opened");
  EXPECT_EQ(reader.Ask("verify", 2), "0");
}

TEST_F(SharedTest, AKeptBufferServesAWorkerThatComesAfterItsCreatorWasKilled) {
  const Bytes size = on_stand_in() ? MiB(16) : GiB(5);
  GpuClient& creator = Join();
  ASSERT_EQ(creator.Ask("share", "x"), "won");
  creator.Do("back", size);
  creator.Do("fill", 1);
  creator.Do("seal", "keep");
  creator.Signal(SIGKILL);
  ASSERT_TRUE(Eventually([&] { return SharedBuffer::List(own_).at(0).pids.empty(); }));

  const Instant start = SystemClock().Now();
  const SharedBuffer buffer = SharedBuffer::Open(own_, "x");
  std::cout << "opened " << FormatBytes(size) << " in "
            << std::chrono::duration<double, std::milli>(SystemClock().Now() - start).count()
            << " ms\n";
  EXPECT_EQ(gpu().Mismatches(buffer.data(), size, 1), 0);
}

TEST_F(SharedTest, AKernelCannotChangeASealedBufferOfTheVmmBacking) {
  if (TestHeapBacking() != Backing::kVmm) GTEST_SKIP() << "an IPC mapping is always writable";
  GpuClient& creator = Join();
  GpuClient& opener = Join();
  ASSERT_EQ(creator.Ask("share", "x"), "won");
  creator.Do("back", MiB(2));
  creator.Do("fill", 1);
  creator.Do("seal");
  ASSERT_EQ(opener.Ask("share", "x"), "opened");
  const SharedBuffer buffer = SharedBuffer::Open(own_, "x");
  for (GpuClient* writer : {&creator, &opener}) {
    writer->Ask("fill", 2);
    EXPECT_TRUE(writer->Ask("verify", 2).starts_with("error"));
  }
  EXPECT_EQ(gpu().Mismatches(buffer.data(), MiB(2), 1), 0);
}

}  // namespace
}  // namespace mb::test
