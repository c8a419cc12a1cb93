#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <cstdlib>
#include <string>

#include "absl/strings/match.h"
#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"
#include "tests/support/temp_dir.h"

namespace mb {
namespace {

// tests/access/defaults_test.py tries the default paths, in namespaces of its own.
class SocketPathTest : public testing::Test {
 protected:
  const test::TempDir folder_;
  const std::string system_ = folder_.Path("system.sock");
};

TEST_F(SocketPathTest, ANamedSocketComesFirstAndTheVariableSecond) {
  setenv(kSocketVariable, "variable.sock", 1);
  EXPECT_EQ(ClientSocketPath("named.sock"), "named.sock");
  EXPECT_EQ(DaemonSocketPath("named.sock"), "named.sock");
  EXPECT_EQ(ClientSocketPath(""), "variable.sock");
  EXPECT_EQ(DaemonSocketPath(""), "variable.sock");
  unsetenv(kSocketVariable);
}

TEST_F(SocketPathTest, ASocketHasBeenServedIfItOrItsLockFileIsLeft) {
  EXPECT_FALSE(HasBeenServed(system_));
  ASSERT_TRUE(ListenUnix(system_, SOCK_STREAM).ok());
  EXPECT_FALSE(DaemonAnswers(system_));
  EXPECT_TRUE(HasBeenServed(system_));
  folder_.Write("other.sock.lock", "");
  EXPECT_TRUE(HasBeenServed(folder_.Path("other.sock")));
}

TEST_F(SocketPathTest, AStoppedDaemonWithAFullBacklogDoesNotHangTheChoice) {
  const UniqueFd listener = ListenUnix(system_, SOCK_STREAM).value();
  ASSERT_EQ(listen(listener.get(), 1), 0);
  for (int i = 0; i < 8; ++i) EXPECT_TRUE(DaemonAnswers(system_));
}

TEST_F(SocketPathTest, APathOver107BytesIsRefusedWithItsLength) {
  EXPECT_TRUE(CheckSocketPath(std::string(107, 'x')).ok());
  const absl::Status status = CheckSocketPath(std::string(108, 'x'));
  EXPECT_TRUE(absl::IsInvalidArgument(status));
  EXPECT_TRUE(absl::StrContains(status.message(), "108 bytes long, and the limit is 107"));
}

TEST_F(SocketPathTest, TheLongestSocketStillHasADescriptorSocket) {
  const std::string name = "/broker.sock";
  std::string deep = folder_.Path("d");
  deep.resize(107 - name.size(), 'd');
  ASSERT_EQ(mkdir(deep.c_str(), 0700), 0);
  const std::string path = DescriptorSocketPath(deep + name);
  const absl::StatusOr<UniqueFd> listener = ListenUnix(path, SOCK_SEQPACKET);
  ASSERT_TRUE(listener.ok()) << listener.status();
  EXPECT_EQ(ConnectUnix(path, SOCK_SEQPACKET).status(), absl::OkStatus());
}

TEST_F(SocketPathTest, ErrorsNameThePathAndTheCause) {
  const std::string missing = folder_.Path("missing/broker.sock");
  EXPECT_EQ(ListenUnix(missing, SOCK_STREAM).status(),
            absl::NotFoundError("cannot listen on '" + missing + "': No such file or directory"));
  ASSERT_TRUE(ListenUnix(system_, SOCK_STREAM).ok());
  EXPECT_EQ(ConnectUnix(system_, SOCK_STREAM).status(),
            absl::UnavailableError("cannot connect to '" + system_ + "': Connection refused"));
}

class TicketTest : public testing::Test {
 protected:
  void SetUp() override {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
    daemon_.Reset(ends[0]);
    client_.Reset(ends[1]);
  }

  UniqueFd daemon_;
  UniqueFd client_;
};

TEST_F(TicketTest, ATicketTravelsAlone) {
  ASSERT_TRUE(SendTicket(client_.get(), UINT64_MAX - 1).ok());
  const TicketMessage message = ReceiveTicket(daemon_.get()).value();
  EXPECT_EQ(message.ticket, UINT64_MAX - 1);
  EXPECT_FALSE(message.descriptor);
}

TEST_F(TicketTest, ADescriptorArrivesOpenAndClosesOnExec) {
  const test::TempDir folder;
  const UniqueFd file(open(folder.Write("segment", "data").c_str(), O_RDONLY));
  ASSERT_TRUE(SendPacket(daemon_.get(), TicketBytes(7), file.get()).ok());

  const TicketMessage message = ReceiveTicket(client_.get()).value();
  EXPECT_EQ(message.ticket, 7U);
  std::string contents(4, ' ');
  ASSERT_EQ(read(message.descriptor.get(), contents.data(), contents.size()), 4);
  EXPECT_EQ(contents, "data");
  EXPECT_EQ(fcntl(message.descriptor.get(), F_GETFD), FD_CLOEXEC);
}

TEST_F(TicketTest, AMessageThatIsTooShortOrTooLongIsRefusedAndTheNextOneIsRead) {
  for (const size_t length : {7, 1025}) {
    ASSERT_TRUE(SendPacket(client_.get(), std::string(length, 'x')).ok());
    EXPECT_TRUE(absl::IsInvalidArgument(ReceiveTicket(daemon_.get()).status())) << length;
  }
  ASSERT_TRUE(SendTicket(client_.get(), 5).ok());
  EXPECT_EQ(ReceiveTicket(daemon_.get()).value().ticket, 5U);
}

TEST_F(TicketTest, AClosedPeerIsUnavailableAndRaisesNoSignal) {
  daemon_.Reset();
  EXPECT_TRUE(absl::IsUnavailable(ReceiveTicket(client_.get()).status()));
  EXPECT_TRUE(absl::IsUnavailable(SendTicket(client_.get(), 1)));
}

}  // namespace
}  // namespace mb
