// A client without the library, driven by RawClient (raw_client.h). It answers each line of its
// input with one line. Messages pass through it as hex, so it can also send broken ones.

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <memory>
#include <span>
#include <sstream>
#include <vector>

#include "absl/strings/escaping.h"
#include "common/base/text.h"
#include "common/cuda/driver.h"
#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"

namespace mb::test {
namespace {

// Any kind of RPC that has one request.
class Rpc {
 public:
  Rpc(grpc::GenericStub& stub, const std::string& method, const std::string& request)
      : stream_(stub.PrepareCall(&context_, method, &queue_)) {
    stream_->StartCall(this);
    Await();
    const grpc::Slice slice(request);
    stream_->WriteLast(grpc::ByteBuffer(&slice, 1), {}, this);
    Await();
  }
  ~Rpc() { context_.TryCancel(); }

  // "message HEX", or "end CODE TEXT".
  std::string Next() {
    grpc::ByteBuffer buffer;
    stream_->Read(&buffer, this);
    if (grpc::Slice slice; Await() && buffer.DumpToSingleSlice(&slice).ok()) {
      return "message " +
             absl::BytesToHexString({reinterpret_cast<const char*>(slice.begin()), slice.size()});
    }
    grpc::Status status;
    stream_->Finish(&status, this);
    Await();
    return "end " + std::to_string(status.error_code()) + " " + Printable(status.error_message());
  }

 private:
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    return queue_.Next(&tag, &ok) && ok;
  }

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
};

class Script {
 public:
  explicit Script(char** arguments) : arguments_(arguments), socket_(arguments[1]) {}

  std::string Run(const std::string& line) {
    std::istringstream words(line);
    std::string command;
    uint64_t number = 0;
    std::string first;
    std::string second;
    words >> command >> number >> first >> second;

    if (command == "start") {
      calls_[number] = std::make_unique<Rpc>(Stub(), first, absl::HexStringToBytes(second));
    } else if (command == "next") {
      return calls_.at(number)->Next();
    } else if (command == "drop") {
      calls_.erase(number);
    } else if (command == "disconnect") {
      calls_.clear();
      stub_.reset();
    } else if (command == "exec") {
      std::cout << "ok" << std::endl;
      execv("/proc/self/exe", arguments_);
    } else if (command == "map") {
      return Map(number);
    } else if (command == "fill") {
      std::fill(mappings_.at(number).begin(), mappings_.at(number).end(), first.at(0));
    } else if (command == "contents") {
      return Contents(mappings_.at(number));
    } else if (command == "flood") {
      return Flood(number);
    } else if (command == "drain") {
      return Drain(number);
    } else if (command == "redeem") {
      return Redeem(number);
    } else if (command == "send") {
      SendPacket(Tickets(), absl::HexStringToBytes(first)).IgnoreError();
    } else if (command == "receive") {
      return Receive();
    } else if (command == "hang_up") {
      tickets_.Reset();
    } else if (command == "take") {
      return TakeFromDriver(number);
    } else {
      return "unknown command";
    }
    return "ok";
  }

 private:
  grpc::GenericStub& Stub() {
    if (!stub_) {
      grpc::ChannelArguments options;
      options.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
      // Its timer would write to a daemon that has exited, and fail the calls before they are read.
      options.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
      stub_ = std::make_unique<grpc::GenericStub>(grpc::CreateCustomChannel(
          "unix:" + socket_, grpc::InsecureChannelCredentials(), options));
    }
    return *stub_;
  }

  int Tickets() {
    if (!tickets_) tickets_ = ConnectUnix(DescriptorSocketPath(socket_), SOCK_SEQPACKET).value();
    return tickets_.get();
  }

  std::string Map(uint64_t ticket) {
    SendTicket(Tickets(), ticket).IgnoreError();
    const UniqueFd file = ReceiveTicket(Tickets()).value().descriptor;
    struct stat about {};
    if (fstat(file.get(), &about) != 0) return "denied";
    if (ftruncate(file.get(), about.st_size * 2) == 0 || ftruncate(file.get(), 0) == 0) {
      return "resizable";
    }
    const auto size = static_cast<size_t>(about.st_size);
    void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (address == MAP_FAILED) return "unmappable";
    mappings_[ticket] = {static_cast<char*>(address), size};
    return "ok";
  }

  std::string Redeem(uint64_t ticket) {
    SendTicket(Tickets(), ticket).IgnoreError();
    const TicketMessage answer = ReceiveTicket(Tickets()).value();
    return answer.descriptor ? "ok" : "denied " + answer.problem;
  }

  // The next packet of the descriptor socket, in hex.
  std::string Receive() {
    std::vector<char> buffer(kMaxPacketBytes);
    const absl::StatusOr<Packet> packet = ReceivePacket(Tickets(), buffer);
    return packet.ok() ? absl::BytesToHexString(std::string(packet->bytes)) : "closed";
  }

  static std::string Contents(std::span<const char> memory) {
    if (!std::equal(memory.begin() + 1, memory.end(), memory.begin())) return "mixed";
    return memory.front() == 0 ? "zeros" : std::string(1, memory.front());
  }

  // Sends tickets that are nobody's, without reading, until the daemon stops taking them.
  std::string Flood(uint64_t most) {
    const timeval patience{.tv_usec = 100'000};
    setsockopt(Tickets(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    uint64_t sent = 0;
    while (sent < most && SendTicket(Tickets(), sent).ok()) ++sent;
    return std::to_string(sent);
  }

  std::string Drain(uint64_t count) {
    for (uint64_t ticket = 0; ticket < count; ++ticket) {
      if (ReceiveTicket(Tickets()).value().ticket != ticket) return "out of order";
    }
    return "ok";
  }

  // As a program does that has never heard of the broker.
  static std::string TakeFromDriver(uint64_t size) {
    const Driver& driver = *Driver::Load().value();
    CUcontext context = nullptr;
    driver.PrimaryCtxRetain(&context, 0);
    const ScopedContext current(driver, context);
    CUdeviceptr address = 0;
    return driver.MemAlloc(&address, size) == CUDA_SUCCESS ? "ok" : "failed";
  }

  char** arguments_;
  std::string socket_;
  std::unique_ptr<grpc::GenericStub> stub_;
  std::map<uint64_t, std::unique_ptr<Rpc>> calls_;
  UniqueFd tickets_;
  std::map<uint64_t, std::span<char>> mappings_;
};

}  // namespace
}  // namespace mb::test

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: raw_client SOCKET\n";
    return 2;
  }
  mb::test::Script script(argv);
  for (std::string line; std::getline(std::cin, line);) std::cout << script.Run(line) << std::endl;
}
