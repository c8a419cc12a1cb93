#pragma once

namespace mb::cli {

// The kernels of PatternKernels. They are PTX so that the build needs no CUDA compiler, and of a
// version that every driver since CUDA 12.0 compiles. Each is a grid-stride loop over the words.
inline constexpr const char* kPatternPtx = R"ptx(
.version 7.0
.target sm_50
.address_size 64

.visible .entry membroker_fill(.param .u64 address, .param .u64 words, .param .u32 seed)
{
  .reg .pred %done;
  .reg .u32 %seed, %block, %blocks, %thread, %threads, %value;
  .reg .u64 %base, %words, %index, %stride, %at;

  ld.param.u64 %base, [address];
  ld.param.u64 %words, [words];
  ld.param.u32 %seed, [seed];
  cvta.to.global.u64 %base, %base;
  mov.u32 %block, %ctaid.x;
  mov.u32 %blocks, %nctaid.x;
  mov.u32 %thread, %tid.x;
  mov.u32 %threads, %ntid.x;
  cvt.u64.u32 %index, %thread;
  mad.wide.u32 %index, %block, %threads, %index;
  mul.wide.u32 %stride, %blocks, %threads;
NEXT:
  setp.ge.u64 %done, %index, %words;
  @%done bra END;
  cvt.u32.u64 %value, %index;
  mad.lo.u32 %value, %value, 2654435761, %seed;
  mad.lo.u64 %at, %index, 4, %base;
  st.global.u32 [%at], %value;
  add.u64 %index, %index, %stride;
  bra NEXT;
END:
  ret;
}

.visible .entry membroker_verify(.param .u64 address, .param .u64 words, .param .u32 seed,
                                 .param .u64 mismatches_address)
{
  .reg .pred %done, %differs;
  .reg .u32 %seed, %block, %blocks, %thread, %threads, %value, %found, %wrong;
  .reg .u64 %base, %words, %index, %stride, %at;

  ld.param.u64 %base, [address];
  ld.param.u64 %words, [words];
  ld.param.u32 %seed, [seed];
  cvta.to.global.u64 %base, %base;
  mov.u32 %block, %ctaid.x;
  mov.u32 %blocks, %nctaid.x;
  mov.u32 %thread, %tid.x;
  mov.u32 %threads, %ntid.x;
  cvt.u64.u32 %index, %thread;
  mad.wide.u32 %index, %block, %threads, %index;
  mul.wide.u32 %stride, %blocks, %threads;
  mov.u32 %wrong, 0;
NEXT:
  setp.ge.u64 %done, %index, %words;
  @%done bra END;
  cvt.u32.u64 %value, %index;
  mad.lo.u32 %value, %value, 2654435761, %seed;
  mad.lo.u64 %at, %index, 4, %base;
  ld.global.u32 %found, [%at];
  setp.ne.u32 %differs, %found, %value;
  @%differs add.u32 %wrong, %wrong, 1;
  add.u64 %index, %index, %stride;
  bra NEXT;
END:
  ld.param.u64 %at, [mismatches_address];
  cvta.to.global.u64 %at, %at;
  setp.ne.u32 %differs, %wrong, 0;
  @%differs red.global.add.u32 [%at], %wrong;
  ret;
}

.visible .entry membroker_spin_fill(.param .u64 address, .param .u64 words, .param .u32 seed,
                                    .param .u64 nanoseconds)
{
  .reg .pred %done;
  .reg .u32 %seed, %block, %blocks, %thread, %threads, %value;
  .reg .u64 %base, %words, %first, %index, %stride, %at, %span, %start, %elapsed;

  ld.param.u64 %base, [address];
  ld.param.u64 %words, [words];
  ld.param.u32 %seed, [seed];
  ld.param.u64 %span, [nanoseconds];
  cvta.to.global.u64 %base, %base;
  mov.u32 %block, %ctaid.x;
  mov.u32 %blocks, %nctaid.x;
  mov.u32 %thread, %tid.x;
  mov.u32 %threads, %ntid.x;
  cvt.u64.u32 %first, %thread;
  mad.wide.u32 %first, %block, %threads, %first;
  mul.wide.u32 %stride, %blocks, %threads;
  mov.u64 %start, %globaltimer;
PASS:
  mov.u64 %index, %first;
NEXT:
  setp.ge.u64 %done, %index, %words;
  @%done bra PASSED;
  cvt.u32.u64 %value, %index;
  mad.lo.u32 %value, %value, 2654435761, %seed;
  mad.lo.u64 %at, %index, 4, %base;
  // Volatile, or the compiler may drop every pass but one.
  st.volatile.global.u32 [%at], %value;
  add.u64 %index, %index, %stride;
  bra NEXT;
PASSED:
  mov.u64 %elapsed, %globaltimer;
  sub.u64 %elapsed, %elapsed, %start;
  setp.ge.u64 %done, %elapsed, %span;
  @!%done bra PASS;
  ret;
}
)ptx";

}  // namespace mb::cli
