#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "common/os/unique_fd.h"
#include "tests/support/test_daemon.h"

namespace mb::test {

// Stands between this process and a daemon, to lose or alter replies. It takes one connection at a
// time on the main socket, and any number on the descriptor socket.
class Relay {
 public:
  explicit Relay(const TestDaemon& daemon);
  ~Relay();

  std::string socket() const { return folder_.Path("broker.sock"); }
  const TempDir& folder() const { return folder_; }

  // Closes the connection in place of delivering each of the next `count` replies.
  void LoseReplies(int count) { losses_ = count; }
  int losses_left() const { return losses_; }
  // Answers each of the next `count` direct calls itself, as a daemon does at a limit.
  void RefuseCalls(int count) { refusals_ = count; }
  int refusals_left() const { return refusals_; }
  // From now on sends every direct call back to gRPC, as an older daemon does most of them.
  void SendCallsToGrpc() { to_grpc_ = true; }
  // Closes the present connections.
  void Cut();
  // Makes the sockets vanish, or come back.
  void Hide(bool hidden) const;
  // The direct calls that have passed.
  int direct_calls() const { return direct_calls_; }
  // Whether the client has sent anything on the main socket.
  bool used_grpc() const { return used_grpc_; }
  // From now on replaces `from` in replies by `to`, which has the same length.
  void Rewrite(std::string from, std::string to);

 private:
  void Run();
  void RunPackets();
  // These return whether the connection stays open.
  bool Pass(int from, int to, bool reply);
  bool PassPacket(int from, int to, bool reply);
  bool Alter(std::string& reply, bool has_message);

  const std::string daemon_socket_;
  TempDir folder_;
  UniqueFd listener_;
  UniqueFd packet_listener_;
  std::atomic<int> direct_calls_ = 0;
  std::atomic<int> losses_ = 0;
  std::atomic<int> refusals_ = 0;
  std::atomic<bool> to_grpc_ = false;
  std::atomic<bool> used_grpc_ = false;
  std::mutex mutex_;
  std::condition_variable accepted_;
  UniqueFd client_;
  std::vector<UniqueFd> packet_connections_;  // In pairs: the client's end, then the daemon's.
  std::string from_;
  std::string to_;
  std::thread thread_;
  std::thread packet_thread_;
};

}  // namespace mb::test
