// A program with a static CUDA runtime, which prints the same results in every run.

#include <cuda_runtime.h>

#include "spill_work.cuh"

int main() {
  constexpr size_t kSize = 160 * kMib;
  Start();
  unsigned* words = nullptr;
  MUST(cudaMalloc(&words, kSize));
  MUST(cudaMemset(words, 1, kSize));
  std::vector<unsigned> sample(1024);
  const size_t sample_size = sample.size() * sizeof(unsigned);
  for (unsigned step = 0; step < kSteps; ++step) {
    Mix<<<Blocks(kSize), kThreads>>>(words);
    MUST(cudaGetLastError());
    unsigned* copy = nullptr;
    MUST(cudaMalloc(&copy, 4 * kMib));
    MUST(cudaMemcpyAsync(copy, words, 4 * kMib, cudaMemcpyDeviceToDevice));
    MUST(cudaMemsetAsync(copy + step, step, 64));
    usleep(kPauseMicroseconds);
    MUST(cudaMemcpy(sample.data(), copy, sample_size, cudaMemcpyDeviceToHost));
    MUST(cudaMemcpy(words + step * 200'000, sample.data(), sample_size, cudaMemcpyHostToDevice));
    MUST(cudaFree(copy));
    PrintDigest(sample);
  }
  std::vector<unsigned> all(kSize / sizeof(unsigned));
  MUST(cudaMemcpy(all.data(), words, kSize, cudaMemcpyDeviceToHost));
  PrintDigest(all);
}
