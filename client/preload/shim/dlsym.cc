// The hook for dlsym. glibc answers RTLD_NEXT and RTLD_DEFAULT from the caller's return address, so
// the hook must leave no frame behind when it forwards. No compiler promises a tail call at every
// optimisation level, hence the assembly: it asks which function should answer, and jumps there.

#include <dlfcn.h>

#include "client/preload/shim/driver_symbols.h"

namespace mb::preload {
namespace {

void* FindHooked(void* handle, const char* symbol) {
  const HookId hook = HookForSymbol(symbol);
  void* const real = DriverFunction(hook);
  void* const found = NextDlsym()(handle, symbol);
  if (found == nullptr) return nullptr;
  if (found == real) return HookFunction(hook);
  if (found != HookFunction(hook) || real != nullptr) return found;
  // A program that probes for the driver must not find the shim instead. As a tail call, this would
  // search from the program and find the shim again.
  void* volatile const next = NextDlsym()(RTLD_NEXT, symbol);
  return next;
}

}  // namespace

extern "C" [[gnu::used]] Dlsym ChooseDlsym(void* handle, const char* symbol) {
  // Whoever asks for the next definition is an interposer, and would get calls of its own back.
  return handle == RTLD_NEXT || HookForSymbol(symbol) == kHookCount ? NextDlsym() : FindHooked;
}

}  // namespace mb::preload

#if defined(__x86_64__)
__asm__(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, @function
dlsym:
  .cfi_startproc
  endbr64
  sub $24, %rsp
  .cfi_adjust_cfa_offset 24
  mov %rdi, (%rsp)
  mov %rsi, 8(%rsp)
  call ChooseDlsym
  mov (%rsp), %rdi
  mov 8(%rsp), %rsi
  add $24, %rsp
  .cfi_adjust_cfa_offset -24
  jmp *%rax
  .cfi_endproc
  .size dlsym, . - dlsym
  .popsection
)");
#elif defined(__aarch64__)
__asm__(R"(
  .pushsection .text
  .balign 4
  .globl dlsym
  .type dlsym, %function
dlsym:
  hint 34
  stp x29, x30, [sp, -32]!
  stp x0, x1, [sp, 16]
  bl ChooseDlsym
  mov x16, x0
  ldp x0, x1, [sp, 16]
  ldp x29, x30, [sp], 32
  br x16
  .size dlsym, . - dlsym
  .popsection
)");
#else
#error "the shim supports x86-64 and AArch64"
#endif
