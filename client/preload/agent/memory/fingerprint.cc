#include "client/preload/agent/memory/fingerprint.h"

#include <vector>

namespace mb::preload {
namespace {

using Wide = unsigned __int128;

uint64_t MultiplyAdd(uint64_t a, uint64_t b, uint64_t addend) {
  const Wide sum = Wide{a} * b + addend;
  const uint64_t folded =
      (static_cast<uint64_t>(sum) & kFingerprintPrime) + static_cast<uint64_t>(sum >> 61);
  return folded >= kFingerprintPrime ? folded - kFingerprintPrime : folded;
}

}  // namespace

Fingerprint FingerprintJob::Result() const {
  const auto join = [](uint64_t low, uint64_t high) {
    return MultiplyAdd(high, uint64_t{1} << 32, low);
  };
  return {join(sums[0], sums[1]), join(sums[2], sums[3])};
}

void FingerprintOnHost(const FingerprintKey& key, std::span<const uint32_t> words,
                       FingerprintJob& job) {
  std::vector<Fingerprint> threads(size_t{kFingerprintBlocks} * kFingerprintThreads);
  for (size_t at = 0; at < words.size(); ++at) {
    Fingerprint& value = threads[at / 4 % threads.size()];
    for (const int hash : {0, 1}) value[hash] = MultiplyAdd(value[hash], key.x[hash], words[at]);
    job.nonzero |= words[at];
  }
  for (size_t thread = 0; thread < threads.size(); ++thread) {
    for (const size_t hash : {0, 1}) {
      uint64_t term =
          MultiplyAdd(threads[thread][hash], key.block[thread / kFingerprintThreads][hash], 0);
      term = MultiplyAdd(term, key.thread[thread % kFingerprintThreads][hash], 0);
      job.sums[2 * hash] += term & UINT32_MAX;
      job.sums[2 * hash + 1] += term >> 32;
    }
  }
}

// The kernel is PTX so that the build needs no CUDA compiler. Its values are reduced only so far
// that they stay below 2^62.
// clang-format off
#define MB_FOLD(h) \
  "shr.u64 %t, " h ", 61; and.b64 " h ", " h ", 0x1fffffffffffffff; add.u64 " h ", " h ", %t;\n"
#define MB_MULTIPLY(h, by)                                                                    \
  "mul.hi.u64 %hi, " h ", " by "; mul.lo.u64 " h ", " h ", " by "; shl.b64 %hi, %hi, 3;\n"    \
  MB_FOLD(h) "add.u64 " h ", " h ", %hi;\n" MB_FOLD(h)
#define MB_TAKE_WORD(w)                                               \
  "cvt.u64.u32 %word, " w "; or.b32 %any, %any, " w ";\n"             \
  MB_MULTIPLY("%h0", "%x0") "add.u64 %h0, %h0, %word;\n"              \
  MB_MULTIPLY("%h1", "%x1") "add.u64 %h1, %h1, %word;\n"
#define MB_ADD_NEIGHBOUR(h)                                                                   \
  "mov.b64 {%w0, %w1}, " h "; shfl.sync.bfly.b32 %w0, %w0, %distance, 31, -1;\n"              \
  "shfl.sync.bfly.b32 %w1, %w1, %distance, 31, -1; mov.b64 %word, {%w0, %w1};\n"              \
  "add.u64 " h ", " h ", %word;\n" MB_FOLD(h)
#define MB_ADD_TO_SUMS(h, low, high)                                                          \
  "and.b64 %word, " h ", 0xffffffff; red.global.add.u64 [%job+" low "], %word;\n"             \
  "shr.u64 %word, " h ", 32; red.global.add.u64 [%job+" high "], %word;\n"

const char* const kFingerprintPtx = R"ptx(
.version 7.0
.target sm_50
.address_size 64

.visible .entry membroker_fingerprint(.param .u64 jobs, .param .u64 key)
{
  .reg .pred %more;
  .reg .b32 %piece, %block, %thread, %index, %any, %distance, %w0, %w1, %w2, %w3;
  .reg .b64 %job, %key, %at, %end, %x0, %x1, %h0, %h1, %word, %hi, %t;

  ld.param.u64 %job, [jobs];
  ld.param.u64 %key, [key];
  mov.u32 %piece, %ctaid.y;
  mov.u32 %block, %ctaid.x;
  mov.u32 %thread, %tid.x;
  mad.wide.u32 %job, %piece, 64, %job;
  ld.global.v2.u64 {%at, %end}, [%job];
  add.u64 %end, %at, %end;
  mad.lo.u32 %index, %block, 256, %thread;
  mad.wide.u32 %at, %index, 16, %at;
  ld.global.v2.u64 {%x0, %x1}, [%key];
  mov.u64 %h0, 0;
  mov.u64 %h1, 0;
  mov.u32 %any, 0;
ROW:
  ld.global.v4.u32 {%w0, %w1, %w2, %w3}, [%at];
)ptx" MB_TAKE_WORD("%w0") MB_TAKE_WORD("%w1") MB_TAKE_WORD("%w2") MB_TAKE_WORD("%w3") R"ptx(
  add.u64 %at, %at, 524288;
  setp.lt.u64 %more, %at, %end;
  @%more bra ROW;

  setp.ne.u32 %more, %any, 0;
  @%more st.global.u32 [%job+48], 1;
  mad.wide.u32 %at, %block, 16, %key;
  ld.global.v2.u64 {%x0, %x1}, [%at+16];
)ptx" MB_MULTIPLY("%h0", "%x0") MB_MULTIPLY("%h1", "%x1") R"ptx(
  mad.wide.u32 %at, %thread, 16, %key;
  ld.global.v2.u64 {%x0, %x1}, [%at+2064];
)ptx" MB_MULTIPLY("%h0", "%x0") MB_MULTIPLY("%h1", "%x1") R"ptx(
  mov.u32 %distance, 16;
WARP:
)ptx" MB_ADD_NEIGHBOUR("%h0") MB_ADD_NEIGHBOUR("%h1") R"ptx(
  shr.u32 %distance, %distance, 1;
  setp.ne.u32 %more, %distance, 0;
  @%more bra WARP;

  and.b32 %index, %thread, 31;
  setp.ne.u32 %more, %index, 0;
  @%more ret;
)ptx" MB_ADD_TO_SUMS("%h0", "16", "24") MB_ADD_TO_SUMS("%h1", "32", "40") R"ptx(
  ret;
}
)ptx";
// clang-format on

}  // namespace mb::preload
