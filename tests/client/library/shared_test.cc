// Shared buffers through the public library. tests/gpu/shared_test.cc has the races of processes.

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "absl/cleanup/cleanup.h"
#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"
#include "tests/client/library/fixture.h"
#include "tests/client/library/relay.h"

namespace mb::test {
namespace {

using membroker::SharedBuffer;
using membroker::SharedMetadata;

// On both backends, the test can read and write the memory directly.
SharedBuffer Make(const Client& client, const std::string& name, const std::string& contents,
                  bool keep = false) {
  SharedBuffer buffer = SharedBuffer::Create(client, name);
  contents.copy(static_cast<char*>(buffer.Allocate(contents.size())), contents.size());
  buffer.Seal({.keep = keep});
  return buffer;
}

std::string Contents(const SharedBuffer& buffer) {
  return {static_cast<const char*>(buffer.data()), buffer.size()};
}

template <typename Call>
testing::AssertionResult Fails(membroker_status code, const std::string& part, const Call& call) {
  const membroker::Error error = Thrown(call);
  if (error.code() == code) return Mentions(error.what(), part);
  return testing::AssertionFailure() << "code " << error.code() << ": " << error.what();
}

bool Awaited(const Client& client, uint32_t waiters) {
  return Eventually([&] { return SharedBuffer::List(client).at(0).waiters == waiters; });
}

std::future<SharedBuffer> RaceInBackground(const Client& client, const std::string& name) {
  return std::async(std::launch::async,
                    [&client, name] { return SharedBuffer::GetOrCreate(client, name, kPatience); });
}

using SharedTest = EachBackendTest;
MB_ON_EACH_BACKEND(SharedTest);

TEST_P(SharedTest, EveryUseInAProcessHasOneAddressUntilTheLastReferenceEnds) {
  SharedBuffer made = Make(Connect("pooled"), "x", "hello");
  const void* address = made.data();
  SharedBuffer opened = SharedBuffer::Open(Connect("capped"), "x");
  EXPECT_EQ(opened.data(), address);
  EXPECT_EQ(opened.info().id, made.info().id);
  EXPECT_EQ(opened.info().created, 0);
  made.Close();
  EXPECT_EQ(Contents(opened), "hello");

  Buffer reference = opened.Share();
  opened.Close();
  EXPECT_EQ(std::memcmp(reference.data(), "hello", 5), 0);
  EXPECT_EQ(Held("pooled"), 2_MiB);
  EXPECT_EQ(Held("capped"), 0);
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_INVALID_ARGUMENT, "null", [&] { opened.data(); }));
  reference.FreeAfter(nullptr);
  EXPECT_TRUE(Eventually([&] { return Held("pooled") == 0; }));
  EXPECT_EQ(daemon_.Device().cached, Bytes());
}

TEST_P(SharedTest, ThreadsOpenAndCloseOneBufferAtOnce) {
  const Client client = Connect();
  Make(client, "x", "steady", /*keep=*/true);
  std::deque<std::jthread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (int round = 0; round < 40; ++round) {
        ASSERT_EQ(Contents(SharedBuffer::Open(client, "x")), "steady");
      }
    });
  }
  threads.clear();
  EXPECT_TRUE(SharedBuffer::List(client).at(0).pids.empty());
}

TEST_P(SharedTest, AFillerThatGivesUpLeavesNothingOfItsDataToTheNext) {
  const Client client = Connect("pooled");
  SharedBuffer first = SharedBuffer::GetOrCreate(client, "x");
  std::memset(first.Allocate(100), 'a', 100);
  std::future<SharedBuffer> racer = RaceInBackground(client, "x");
  ASSERT_TRUE(Awaited(client, 1));
  first.Close();

  const SharedBuffer second = racer.get();
  ASSERT_FALSE(second.sealed());
  second.Allocate(100);
  racer = RaceInBackground(client, "x");
  ASSERT_TRUE(Awaited(client, 1));
  second.Seal();
  EXPECT_EQ(Contents(racer.get()), std::string(100, '\0'));
}

TEST_P(SharedTest, AProgramBuiltWithTheFirstReleasesStructsStillWorks) {
  const Client client = Connect();
  const SharedBuffer made = SharedBuffer::Create(client, "x");
  made.Allocate(0);
  made.Seal({.is_public = true});

  const membroker_shared_options options{.struct_size = offsetof(membroker_shared_options, owner),
                                         .owner = "is not read"};
  membroker_shared* opened = nullptr;
  ASSERT_EQ(membroker_shared_open(client.get(), "x", &options, &opened), MEMBROKER_OK);
  EXPECT_TRUE(SharedBuffer(opened).sealed());

  membroker_shared_listing* listing = nullptr;
  size_t count = 0;
  ASSERT_EQ(membroker_shared_list(client.get(), &listing, &count), MEMBROKER_OK);
  membroker_shared_entry entry{.struct_size = offsetof(membroker_shared_entry, is_public),
                               .is_public = 7};
  EXPECT_EQ(membroker_shared_listing_get(listing, 0, &entry), MEMBROKER_OK);
  EXPECT_STREQ(entry.name, "x");
  EXPECT_EQ(entry.is_public, 7);
  membroker_shared_listing_free(listing);
  EXPECT_TRUE(SharedBuffer::List(client).at(0).is_public);
}

TEST_P(SharedTest, AnEmptyBufferTakesNoMemory) {
  const Client client = Connect();
  const SharedBuffer made = Make(client, "x", "");
  const SharedBuffer opened = SharedBuffer::Open(client, "x");
  EXPECT_EQ(opened.size(), 0);
  EXPECT_EQ(opened.Share().Resolve(), nullptr);
  EXPECT_EQ(Held(), 0);
}

TEST_P(SharedTest, ABufferThatCannotBeMappedIsLeftClosed) {
  if (GetParam() == TestBackend::kHost) GTEST_SKIP() << "every process sees every host device";
  Make(Connect(), "x", "hello", /*keep=*/true);
  Actor blind(daemon_, "capped", {.environment = {{"CUDA_VISIBLE_DEVICES", "1"}}});
  const std::string answer = blind.Do("open-shared x");
  EXPECT_TRUE(Mentions(answer, "'x': this process cannot see device 0"));
  EXPECT_TRUE(SharedBuffer::List(Connect()).at(0).pids.empty());
}

using HostSharedTest = LibraryTest;

TEST_F(HostSharedTest, ATableOfThousandsOfTensorsArrivesAsItWasGiven) {
  SharedMetadata table{.user_data = std::string("\0\xff{}", 4)};
  for (uint64_t i = 0; i < 5000; ++i) {
    table.tensors.push_back({"layer." + std::to_string(5000 - i), "bfloat16", i * 64, {4, 8}});
  }
  table.tensors.push_back({"tied \"\n\"", "bfloat16", 0, {8, 4}, {1, 8}});
  table.tensors.push_back({"step", "int64", 8});
  table.tensors.push_back({"none", "bool", 5000 * 64, {0, 3}});
  const Client client = Connect();
  const SharedBuffer made = SharedBuffer::Create(client, "model");
  made.Allocate(5000 * 64, table);
  EXPECT_TRUE(made.metadata() == table);
  made.Seal({.keep = true});
  EXPECT_TRUE(SharedBuffer::Open(Connect(), "model").metadata() == table);

  const membroker::SharedEntry entry = SharedBuffer::List(client).at(0);
  EXPECT_EQ(entry.state, membroker::SharedState::kSealed);
  EXPECT_EQ(entry.tensor_count, 5003);
  EXPECT_EQ(entry.size_bytes, 5000 * 64);
  EXPECT_EQ(entry.charged_bytes, 2_MiB);
  EXPECT_EQ(entry.domain, "capped");
  EXPECT_EQ(entry.pids, std::vector<uint32_t>{static_cast<uint32_t>(getpid())});
}

TEST_F(HostSharedTest, EachMistakeHasItsErrorAndLeavesTheClaimUsable) {
  const Client client = Connect();
  const auto open = [&](const std::string& name) {
    return [&client, name] { SharedBuffer::Open(client, name); };
  };
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_NOT_FOUND, "'x'", open("x")));
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_NOT_FOUND, "'x'", [&] { SharedBuffer::Remove(client, "x"); }));
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_INVALID_ARGUMENT, "UTF-8", open("\xff")));
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_INVALID_ARGUMENT, "255", open(std::string(300, 'n'))));

  const SharedBuffer buffer = SharedBuffer::Create(client, "x");
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_ALREADY_EXISTS, "'x'", [&] { Make(client, "x", ""); }));
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_TIMED_OUT, "still filling",
                    [&] { SharedBuffer::GetOrCreate(client, "x", 10ms); }));
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_FAILED_PRECONDITION, "no memory", [&] { buffer.Seal(); }));
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_FAILED_PRECONDITION, "no memory", [&] { buffer.Share(); }));
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_INVALID_ARGUMENT, "does not fit", [&] {
    buffer.Allocate(15, {{{"w", "float32", 0, {2, 2}}}});
  }));
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_OUT_OF_MEMORY, "'capped'", [&] { buffer.Allocate(2_GiB); }));
  EXPECT_EQ(Held(), 0);

  buffer.Allocate(16);
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_FAILED_PRECONDITION, "already", [&] { buffer.Allocate(1); }));
  buffer.Seal();
  EXPECT_TRUE(Fails(MEMBROKER_ERROR_FAILED_PRECONDITION, "is sealed", [&] { buffer.Seal(); }));
}

TEST_F(HostSharedTest, ASealedBufferIsReadOnlyForItsCreatorToo) {
  const Client client = Connect();
  const auto writable = [](const SharedBuffer& buffer) {
    // The kernel writes for us, and reports a fault rather than raising it.
    return getcwd(static_cast<char*>(buffer.info().data), 4096) != nullptr;
  };
  SharedBuffer made = SharedBuffer::Create(client, "x");
  made.Allocate(4096);
  EXPECT_TRUE(writable(made));
  made.Seal({.keep = true});
  EXPECT_FALSE(writable(made));
  EXPECT_EQ(made.info().read_only, 1);
  made.Close();
  const SharedBuffer opened = SharedBuffer::Open(client, "x");
  EXPECT_FALSE(writable(opened));
  EXPECT_EQ(opened.info().read_only, 1);
}

TEST_F(HostSharedTest, AnInterruptedRacerIsNeitherFillerNorUser) {
  const Client client = Connect();
  SharedBuffer filler = SharedBuffer::Create(client, "x");
  // The name reaches the racer just as it gives up.
  const membroker::InterruptScope scope([&] {
    if (SharedBuffer::List(client).at(0).waiters == 0) return false;
    filler.Close();
    return true;
  });
  EXPECT_EQ(Thrown([&] { SharedBuffer::GetOrCreate(client, "x"); }).code(),
            MEMBROKER_ERROR_CANCELLED);
  EXPECT_TRUE(SharedBuffer::List(client).empty());
}

TEST_F(HostSharedTest, LostRepliesChangeNothing) {
  Relay relay(daemon_);
  const Client client = Client::Connect({.socket = relay.socket(), .domain = "capped"});
  relay.LoseReplies(1);
  SharedBuffer made = SharedBuffer::Create(client, "x");
  made.Allocate(0);
  relay.LoseReplies(1);
  made.Seal({.keep = true});
  relay.LoseReplies(1);
  SharedBuffer opened = SharedBuffer::Open(client, "x");
  relay.LoseReplies(1);
  opened.Close();
  made.Close();
  EXPECT_TRUE(SharedBuffer::List(client).at(0).pids.empty());
  relay.LoseReplies(1);
  SharedBuffer::Remove(client, "x");
  EXPECT_EQ(relay.losses_left(), 0);
}

TEST_F(HostSharedTest, AForkedChildNeitherMapsNorClosesItsParentsBuffer) {
  SharedBuffer made = Make(Connect(), "x", "hello");
  Actor parent(daemon_, "capped");
  ASSERT_EQ(parent.Do("open-shared x"), "ok");
  made.Close();
  EXPECT_EQ(parent.Do("fork"), "ok 0") << parent.err();
  EXPECT_EQ(Held(), 2_MiB);
  EXPECT_EQ(parent.Do("free"), "ok");
  EXPECT_EQ(Held(), 0);
}

TEST_F(HostSharedTest, ItsUserCarriesABufferAcrossARestart) {
  const SharedBuffer made = Make(Connect(), "x", "hello");
  daemon_.Restart();
  const std::string copy = daemon_.folder().Path("copy");
  daemon_.CliOutput({"buffer", "get", "x", copy});
  EXPECT_EQ(ReadFile(copy), "hello");
  EXPECT_EQ(Held(), 2_MiB);
}

TEST_F(HostSharedTest, AProcessKeepsFewDescriptorsAndCannotHandBackJustAnyFile) {
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit few{128, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &few);
  const absl::Cleanup restore = [&] { setrlimit(RLIMIT_NOFILE, &before); };
  const Client client = Connect();
  std::deque<SharedBuffer> buffers;
  for (int i = 0; i < 150; ++i) buffers.push_back(Make(client, std::to_string(i), "data"));
  daemon_.Restart();

  const UniqueFd line = ConnectUnix(DescriptorSocketPath(daemon_.socket()), SOCK_SEQPACKET).value();
  const UniqueFd shrinkable(memfd_create("forged", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(shrinkable.get(), 2_MiB), 0);
  ASSERT_TRUE(SendPacket(line.get(), TicketBytes(buffers.back().info().id), shrinkable.get()).ok());
  EXPECT_TRUE(Mentions(ReceiveTicket(line.get()).value().problem, "not that of a segment"));
  EXPECT_TRUE(Eventually([&] {
    const std::vector<membroker::SharedEntry> list = SharedBuffer::List(client);
    return std::count_if(list.begin(), list.end(), [](const membroker::SharedEntry& entry) {
             return entry.state == membroker::SharedState::kSealed;
           }) == 128 / 4;
  }));
}

TEST_F(HostSharedTest, TheExampleFillsItsTableOnce) {
  for (const bool first : {true, false}) {
    const RunResult run = RunProgram({BuildPath("examples/shared_table")}, {daemon_.environment()});
    EXPECT_EQ(run.exit_code, 0) << run;
    EXPECT_EQ(run.out.starts_with("filling"), first);
    EXPECT_TRUE(Mentions(run.out, "4096 x 256 float32"));
  }
}

}  // namespace
}  // namespace mb::test
