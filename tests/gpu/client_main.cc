// A process that uses the GPU as its input tells it to, one command and one answer a line.
//
//   connect DOMAIN [PEAK]       attach; with a peak, as a job that declares it
//   allocate SIZE [WAIT_MS]     a buffer through the library
//   take SIZE                   memory straight from the driver, as a rogue program does
//   open HANDLE SIZE            an IPC handle, in hex; answers the driver's time in nanoseconds
//   close                       that mapping; answers the time likewise
//   free                        the newest buffer
//   spill                       install a callback that frees the oldest buffer and retries
//   share NAME                  get or create a shared buffer; answers "won" or "opened"
//   back SIZE, seal [keep]      give that its memory; publish it
//   unshare                     close it
//   fill SEED, spin SEED MS     queue a kernel on the newest memory
//   verify SEED                 answers the number of its wrong words
//   zero                        answers "yes" or "no"
//   burst SIZE BLOCKS USE SEED  take blocks of SIZE from a heap, write and verify the first USE
//                               bytes of each, and free them; answers the number of wrong words
//   trim                        give that heap's memory back
//
// A refusal answers "refused SOURCE", any other error "error: ...", and the rest "ok".

#include <chrono>
#include <deque>
#include <iostream>
#include <sstream>

#include "absl/strings/escaping.h"
#include "membroker/membroker.hpp"
#include "tests/support/eventually.h"
#include "tests/support/gpu.h"

namespace mb::test {
namespace {

using std::chrono::milliseconds;

class Session {
 public:
  std::string Execute(const std::string& line) {
    words_ = std::istringstream(line);
    const std::string command = Word();
    if (command == "open") return Open();
    if (command == "close") return Timed([&] { return gpu_.driver().IpcCloseMemHandle(address_); });
    if (command == "verify") return std::to_string(gpu_.Mismatches(memory(), size_, Number()));
    if (command == "zero") return gpu_.IsZero(memory(), size_) ? "yes" : "no";
    if (command == "share") return Share();
    if (command == "burst") return std::to_string(Burst());
    Act(command);
    return "ok";
  }

 private:
  std::string Word() {
    std::string word;
    words_ >> word;
    return word;
  }
  // Zero if the line has ended.
  uint64_t Number() { return std::stoull("0" + Word()); }
  void* memory() const { return reinterpret_cast<void*>(address_); }

  template <typename Call>
  std::string Timed(Call call) const {
    const Instant start = SystemClock().Now();
    const CUresult result = call();
    const Duration taken = SystemClock().Now() - start;
    gpu_.Check(result);
    return std::to_string(taken.count());
  }

  void Act(const std::string& command) {
    if (command == "connect") {
      membroker::ConnectOptions options{.domain = Word()};
      if (const uint64_t peak = Number(); peak != 0) options.job = {.peak = peak};
      client_ = membroker::Client::Connect(options);
    } else if (command == "allocate") {
      const uint64_t size = Number();
      buffers_.push_back(client_.Allocate(size, {.wait = milliseconds(Number())}));
      address_ = DeviceAddress(buffers_.back().data());
      size_ = Bytes(size);
    } else if (command == "take") {
      size_ = Bytes(Number());
      gpu_.Check(gpu_.driver().MemAlloc(&address_, size_.count()), "cuMemAlloc");
    } else if (command == "free") {
      buffers_.at(buffers_.size() - 1).Free();
      buffers_.pop_back();
    } else if (command == "spill") {
      client_.OnFailure([this](const membroker::FailureInfo&) {
        if (buffers_.empty()) return membroker::kDecline;
        buffers_.pop_front();
        return membroker::kRetry;
      });
    } else if (command == "back") {
      size_ = Bytes(Number());
      address_ = DeviceAddress(shared_.Allocate(size_.count()));
    } else if (command == "seal") {
      shared_.Seal({.keep = Word() == "keep"});
    } else if (command == "unshare") {
      shared_.Close();
    } else if (command == "trim") {
      heap_.Trim();
    } else if (command == "fill") {
      gpu_.Fill(memory(), size_, Number());
    } else if (command == "spin") {
      const uint32_t seed = Number();
      gpu_.SpinFill(memory(), size_, seed, milliseconds(Number()));
    } else {
      throw std::invalid_argument("'" + command + "' is not a command");
    }
  }

  std::string Open() {
    CUipcMemHandle handle{};
    absl::HexStringToBytes(Word()).copy(handle.reserved, sizeof handle.reserved);
    size_ = Bytes(Number());
    return Timed([&] {
      return gpu_.driver().IpcOpenMemHandle(&address_, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    });
  }

  std::string Share() {
    shared_ = membroker::SharedBuffer::GetOrCreate(client_, Word());
    address_ = DeviceAddress(shared_.data());
    size_ = Bytes(shared_.size());
    return shared_.sealed() ? "opened" : "won";
  }

  uint64_t Burst() {
    const uint64_t size = Number();
    std::vector<void*> blocks(Number());
    const Bytes used(Number());
    const uint32_t seed = Number();
    if (!heap_) {
      heap_ = membroker::Heap(client_);
      member_ = heap_.Attach(stream_.get());
    }
    for (size_t i = 0; i < blocks.size(); ++i) {
      blocks[i] = member_.Allocate(size, kPatience);
      gpu_.Fill(blocks[i], used, seed + i, stream_.get());
    }
    uint64_t wrong = 0;
    for (size_t i = 0; i < blocks.size(); ++i) {
      wrong += gpu_.Mismatches(blocks[i], used, seed + i, stream_.get());
      member_.Free(blocks[i]);
    }
    return wrong;
  }

  const Gpu& gpu_ = Gpu::Get();
  GpuStream stream_;
  membroker::Client client_;
  std::deque<membroker::Buffer> buffers_;
  membroker::SharedBuffer shared_;
  membroker::Heap heap_;
  membroker::Member member_;
  std::istringstream words_;
  // The newest memory.
  CUdeviceptr address_ = 0;
  Bytes size_;
};

}  // namespace
}  // namespace mb::test

int main() {
  mb::test::Session session;
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << session.Execute(line) << std::endl;
    } catch (const membroker::OutOfMemory& refusal) {
      std::cerr << refusal.what() << std::endl;
      std::cout << "refused " << Name(refusal.failure().source) << std::endl;
    } catch (const std::exception& error) {
      std::cout << "error: " << error.what() << std::endl;
    }
  }
}
