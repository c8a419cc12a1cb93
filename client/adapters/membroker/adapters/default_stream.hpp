// What the null stream means to the adapters. RMM and Thrust pass null for the default stream,
// which is the legacy one or the calling thread's own, depending on how the caller was built.

#pragma once

#include <atomic>
#include <cstdint>

namespace membroker {
namespace detail {

// One for the process. A function whose body depended on the build's macro would not do: the linker
// keeps any one of its copies, and RMM calls a resource through a table from any one source file.
[[gnu::visibility("default")]] inline std::atomic<bool> null_stream_is_per_thread = false;

inline void* ResolveDefaultStream(void* stream) {
  constexpr uintptr_t kPerThread = 2;  // cudaStreamPerThread.
  return stream == nullptr && null_stream_is_per_thread.load(std::memory_order_relaxed)
             ? reinterpret_cast<void*>(kPerThread)
             : stream;
}

}  // namespace detail

// Makes every adapter take null for cudaStreamPerThread from now on. That is also safe for code
// that means the legacy stream, whose work is ordered with every thread's. Without it, a heap keeps
// the threads' streams apart by fences on the legacy stream, which make them wait for each other.
// Call it before attaching null. Threads: any.
inline void UsePerThreadDefaultStream() noexcept { detail::null_stream_is_per_thread = true; }

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
namespace detail {
[[maybe_unused]] static const bool kBuiltPerThread = (UsePerThreadDefaultStream(), true);
}  // namespace detail
#endif

}  // namespace membroker
