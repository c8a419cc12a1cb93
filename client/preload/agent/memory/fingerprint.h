#pragma once

#include <array>
#include <cstdint>
#include <span>

// The hash by which a spill finds out that a piece of device memory still equals its host copy.
//
// A piece is cut into at most 256 rows of 512 KiB. Thread t of block b reads the same four 32-bit
// words of each row, and takes all of its words as the coefficients of a polynomial in x. The hash
// is the sum over all threads of that polynomial times B[b] times T[t], modulo the prime 2^61 - 1.
//
// Each word thus has a monomial of its own in the key's variables, of a degree of at most 1,025. So
// by the Schwartz-Zippel lemma, two different pieces of one size have the same hash with a
// probability of at most 1025 / (2^61 - 1) over the random key. A fingerprint is two such hashes
// with independent keys, so two collide with a probability below 2^-101.
namespace mb::preload {

inline constexpr uint64_t kFingerprintPrime = (uint64_t{1} << 61) - 1;
inline constexpr unsigned kFingerprintBlocks = 128;
inline constexpr unsigned kFingerprintThreads = 256;

// A value for each of the two hashes.
using Fingerprint = std::array<uint64_t, 2>;

// All are below the prime. The kernel knows this layout.
struct FingerprintKey {
  Fingerprint x;
  std::array<Fingerprint, kFingerprintBlocks> block;
  std::array<Fingerprint, kFingerprintThreads> thread;
};

// The kernel's input and output for one piece. It knows this layout too.
struct FingerprintJob {
  uint64_t address = 0;
  uint64_t size = 0;
  // For each hash, the sums of the low and the high halves of its terms.
  std::array<uint64_t, 4> sums{};
  uint64_t nonzero = 0;  // Exact: whether any bit is set.
  uint64_t padding = 0;

  Fingerprint Result() const;
};

// `membroker_fingerprint(jobs, key)`, for a grid of kFingerprintBlocks by the number of jobs.
extern const char* const kFingerprintPtx;

// What the kernel does for one job, on the CPU. It is the definition that tests hold the kernel to.
void FingerprintOnHost(const FingerprintKey& key, std::span<const uint32_t> words,
                       FingerprintJob& job);

}  // namespace mb::preload
