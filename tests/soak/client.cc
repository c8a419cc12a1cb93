// One client of the soak; soak.py starts it.
//
// usage: soak_client BOARD ROW SEED DOMAIN NAMES PAUSE_MS [STRIDE CAP]...
//
// It takes, checks and frees memory of every kind at random, and sleeps in between. The clients in
// every STRIDEth row from its own share a limit of CAP bytes. The first SIGTERM makes it free
// everything, and the second ends it. SIGUSR1 makes it spoil a byte of its own.
// What it finds wrong goes to its output, and it exits with 1.

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <functional>
#include <iostream>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "membroker/membroker.hpp"
#include "tests/soak/board.h"

namespace mb::soak {
namespace {

using namespace membroker::literals;

constexpr size_t kMostPieces = 6;
constexpr uint64_t kJobCap = 12_MiB;
constexpr std::chrono::seconds kDefaultPatience{5};
constexpr std::chrono::seconds kWait{6};

[[noreturn]] void Fail(const std::string& problem) {
  std::cout << problem + " (pid " + std::to_string(getpid()) + ")\n" << std::flush;
  _exit(1);
}

// Visits the words of the first page in every 256 KiB, which keeps most of the memory untouched.
template <typename Visit>
void ForSampledWords(uint64_t size, const Visit& visit) {
  for (uint64_t start = 0; start < size; start += 256_KiB) {
    const uint64_t end = std::min<uint64_t>(size, start + 4_KiB);
    for (uint64_t word = start / 8; word < end / 8; ++word) visit(word);
  }
}

uint64_t PatternAt(uint64_t seed, uint64_t word) { return (seed + word) * 0x9e3779b97f4a7c15; }

struct Piece {
  const char* kind;
  uint64_t* words = nullptr;  // Null for a reservation.
  uint64_t size = 0;
  uint64_t seed = 0;
  uint64_t counted = 0;  // What the daemon must be charging this client's domain for it.
  bool writable = true;
  std::function<void()> free;
};

struct Limit {
  size_t stride;
  uint64_t cap;
};

class Worker {
 public:
  explicit Worker(const std::vector<std::string>& arguments)
      : board_(arguments.at(1)),
        index_(std::stoul(arguments.at(2))),
        row_(board_.row(index_)),
        random_(std::stoull(arguments.at(3))),
        names_(std::stoul(arguments.at(5))),
        pause_ms_(std::stoul(arguments.at(6))) {
    for (size_t at = 7; at < arguments.size(); at += 2) {
      limits_.push_back({std::stoul(arguments[at]), std::stoull(arguments.at(at + 1))});
    }
    membroker::ConnectOptions options{.domain = arguments.at(4)};
    if (Below(3) == 0) {
      options.job = {.max = kJobCap};
      limits_.push_back({SIZE_MAX / 2, kJobCap});
    }
    while (!client_) Tolerantly([&] { client_ = membroker::Client::Connect(options); });
    heap_ = membroker::Heap(client_);
    if (Below(2) == 0) {
      client_.OnFailure([this](const membroker::FailureInfo&) {
        if (pieces_.empty() || Below(2) == 0) return membroker::kDecline;
        Drop(0);
        return membroker::kRetry;
      });
    }
    row_.phase = 1;
  }

  // Returns the signal that has ended the pause, if any.
  int Pause(const sigset_t& signals) {
    const uint64_t millis = Below(2 * pause_ms_);
    const timespec span{static_cast<time_t>(millis / 1000),
                        static_cast<long>(millis % 1000 * 1'000'000)};
    return sigtimedwait(&signals, nullptr, &span);
  }

  void Step() {
    if (!pieces_.empty()) Verify(pieces_[Below(pieces_.size())]);
    if (pieces_.size() > Below(2 * kMostPieces) || pieces_.size() >= kMostPieces) {
      Drop(Below(pieces_.size()));
      if (Below(4) == 0) heap_.Trim();
      return;
    }
    Tolerantly([&] { Take(); });
  }

  // Returns whether it had a byte to spoil.
  bool Spoil() {
    for (const Piece& piece : pieces_) {
      if (piece.words == nullptr || !piece.writable) continue;
      piece.words[1] ^= 1U;
      return true;
    }
    return false;
  }

  void FreeEverything() {
    while (!pieces_.empty()) Drop(0);
    heap_.Trim();
    row_.phase = 2;
  }

 private:
  uint64_t Below(uint64_t bound) { return random_() % bound; }

  void Tolerantly(const std::function<void()>& call) {
    const auto began = std::chrono::steady_clock::now();
    try {
      call();
    } catch (const membroker::OutOfMemory&) {
      ++row_.refusals;
    } catch (const membroker::Error& error) {
      if (error.code() == MEMBROKER_ERROR_TIMED_OUT) return;
      const auto now = std::chrono::steady_clock::now();
      if (error.code() != MEMBROKER_ERROR_NO_DAEMON || now - began < kDefaultPatience) throw;
      // Whether the daemon was really away then, only soak.py knows.
      const std::chrono::duration<double> time = now.time_since_epoch();
      std::cout << "no daemon at " + std::to_string(time.count()) + "\n" << std::flush;
    }
  }

  void Take() {
    const membroker::AllocateOptions how{.wait = Below(32) == 0 ? kWait : membroker::Wait()};
    const uint64_t size = (1 + Below(4)) * 2_MiB;
    const uint64_t choice = Below(10);
    if (choice < 3) return TakeBuffer(size, how, /*lazy=*/choice == 0);
    if (choice < 6) return TakeBlock(choice == 3 ? 256 + Below(1_MiB) : size, how);
    if (choice < 8) return TakeReservation(size, how);
    TakeShared(Below(names_), how);
  }

  void TakeBuffer(uint64_t size, const membroker::AllocateOptions& how, bool lazy) {
    const auto buffer = std::make_shared<membroker::Buffer>(
        client_.Allocate(size, {.wait = how.wait, .lazy = lazy}));
    Keep({"buffer", Fill(buffer->Resolve(how.wait), size), size, last_seed_, buffer->charged_size(),
          true, [buffer] { buffer->Free(); }});
  }

  void TakeBlock(uint64_t size, const membroker::AllocateOptions& how) {
    void* block = heap_.Allocate(size, nullptr, how.wait);
    Keep({"heap block", Fill(block, size), size, last_seed_, size, true,
          [this, block] { heap_.Free(block, nullptr); }});
  }

  void TakeReservation(uint64_t size, const membroker::AllocateOptions& how) {
    const auto reservation = std::make_shared<membroker::Reservation>(client_.Reserve(size, how));
    reservation->Grow(2_MiB, how.wait);
    reservation->Shrink(1_MiB);
    Keep({.kind = "reservation", .counted = size + 1_MiB, .free = [reservation] {
            reservation->Release();
          }});
  }

  // Whoever fills a name writes the same. It stays charged at least while its filler has it.
  void TakeShared(uint64_t number, const membroker::AllocateOptions& how) {
    const std::string name = "soak-" + std::to_string(number);
    if (Below(16) == 0) {
      try {
        membroker::SharedBuffer::Remove(client_, name);
      } catch (const membroker::Error& error) {
        if (error.code() != MEMBROKER_ERROR_NOT_FOUND) throw;
      }
    }
    const uint64_t size = (1 + number % 2) * 2_MiB;
    const auto shared = std::make_shared<membroker::SharedBuffer>(
        membroker::SharedBuffer::GetOrCreate(client_, name, kWait));
    const bool filler = !shared->sealed();
    if (filler) {
      Fill(shared->Allocate(size, {}, how), size, number);
      try {
        shared->Seal({.keep = number % 4 == 0});
      } catch (const membroker::Error& error) {
        if (std::string(error.what()).find("was removed while") == std::string::npos) throw;
        return;
      }
    }
    Keep({"shared buffer", static_cast<uint64_t*>(const_cast<void*>(shared->data())), size, number,
          filler ? size : 0, false, [shared] { shared->Close(); }});
  }

  uint64_t* Fill(void* memory, uint64_t size) { return Fill(memory, size, last_seed_ = random_()); }

  static uint64_t* Fill(void* memory, uint64_t size, uint64_t seed) {
    auto* words = static_cast<uint64_t*>(memory);
    ForSampledWords(size, [&](uint64_t word) { words[word] = PatternAt(seed, word); });
    return words;
  }

  void Verify(const Piece& piece) {
    uint64_t verified = 0;
    ForSampledWords(piece.size, [&](uint64_t word) {
      verified += 8;
      if (piece.words[word] == PatternAt(piece.seed, word)) return;
      Fail(std::string("corrupt: a ") + piece.kind + " at byte " + std::to_string(word * 8));
    });
    row_.verified += verified;
  }

  void Keep(Piece piece) {
    Verify(piece);
    const Board::Lock lock(board_);
    ++row_.grants;
    row_.held += piece.counted;
    for (const Limit& limit : limits_) {
      const uint64_t held = board_.Held(index_ % limit.stride, limit.stride);
      if (held > limit.cap) {
        Fail(std::string("over a cap: a ") + piece.kind + " made it " + std::to_string(held) +
             " of " + std::to_string(limit.cap) + " bytes");
      }
      if (limit.cap != kJobCap) row_.fullest = std::max(row_.fullest, 100 * held / limit.cap);
    }
    pieces_.push_back(std::move(piece));
  }

  void Drop(size_t at) {
    const Piece piece = std::move(pieces_[at]);
    pieces_.erase(pieces_.begin() + static_cast<ptrdiff_t>(at));
    Verify(piece);
    {
      const Board::Lock lock(board_);
      row_.held -= piece.counted;
    }
    piece.free();
  }

  const Board board_;
  const size_t index_;
  Row& row_;
  std::mt19937_64 random_;
  const uint64_t names_;
  const uint64_t pause_ms_;
  std::vector<Limit> limits_;
  membroker::Client client_;
  membroker::Heap heap_;
  std::vector<Piece> pieces_;
  uint64_t last_seed_ = 0;
};

}  // namespace
}  // namespace mb::soak

int main(int count, char** arguments) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGTERM, SIGUSR1}) sigaddset(&signals, signal);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  try {
    mb::soak::Worker worker({arguments, arguments + count});
    bool spoiling = false;
    for (int signal = 0; (signal = worker.Pause(signals)) != SIGTERM;) {
      spoiling = (spoiling || signal == SIGUSR1) && !worker.Spoil();
      worker.Step();
    }
    worker.FreeEverything();
    while (sigwaitinfo(&signals, nullptr) != SIGTERM) continue;
  } catch (const std::exception& error) {
    mb::soak::Fail(std::string("a call failed: ") + error.what());
  }
}
