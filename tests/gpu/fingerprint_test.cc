// The kernel by which a spill finds out what has changed.

#include "client/preload/agent/memory/fingerprint.h"

#include <algorithm>
#include <random>
#include <set>
#include <vector>

#include "tests/support/gpu_test.h"

namespace mb::test {
namespace {

using preload::Fingerprint;
using preload::FingerprintJob;

class FingerprintKernelTest : public GpuTest {
 protected:
  void Load(Bytes size) {
    const auto draw = [this] {
      return Fingerprint{random_() % preload::kFingerprintPrime,
                         random_() % preload::kFingerprintPrime};
    };
    key_.x = draw();
    std::generate(key_.block.begin(), key_.block.end(), draw);
    std::generate(key_.thread.begin(), key_.thread.end(), draw);
    words_.resize(size.count() / sizeof(uint32_t));
    std::generate(words_.begin(), words_.end(), std::ref(random_));
    CUmodule module = nullptr;
    gpu().Check(driver().ModuleLoadData(&module, preload::kFingerprintPtx));
    gpu().Check(driver().ModuleGetFunction(&kernel_, module, "membroker_fingerprint"));
    gpu().Check(driver().MemAlloc(&data_, size.count() + sizeof(FingerprintJob) + sizeof key_));
    job_ = data_ + size.count();
    gpu().Check(driver().MemcpyHtoD(data_, words_.data(), size.count()));
    gpu().Check(driver().MemcpyHtoD(job_ + sizeof(FingerprintJob), &key_, sizeof key_));
  }
  void TearDown() override {
    if (data_ != 0) gpu().Check(driver().MemFree(data_));
  }

  void Set(size_t index, uint32_t word) {
    words_[index] = word;
    gpu().Check(driver().MemcpyHtoD(data_ + index * sizeof word, &word, sizeof word));
  }
  Fingerprint OnDevice() {
    FingerprintJob job{data_, job_ - data_};
    CUdeviceptr key = job_ + sizeof job;
    std::array<void*, 2> parameters = {&job_, &key};
    gpu().Check(driver().MemcpyHtoD(job_, &job, sizeof job));
    gpu().Check(driver().LaunchKernel(kernel_, preload::kFingerprintBlocks, 1, 1,
                                      preload::kFingerprintThreads, 1, 1, 0, nullptr,
                                      parameters.data(), nullptr));
    gpu().Check(driver().MemcpyDtoH(&job, job_, sizeof job));
    return job.Result();
  }
  static const TestDriver& driver() { return gpu().driver(); }

  std::mt19937_64 random_{1};
  preload::FingerprintKey key_{};
  std::vector<uint32_t> words_;
  CUfunction kernel_ = nullptr;
  CUdeviceptr data_ = 0;
  CUdeviceptr job_ = 0;
};

TEST_F(FingerprintKernelTest, ItComputesTheDefinition) {
  Load(MiB(6));
  FingerprintJob expected;
  preload::FingerprintOnHost(key_, words_, expected);
  EXPECT_EQ(OnDevice(), expected.Result());
}

TEST_F(FingerprintKernelTest, AnyBitOrSwapInAWholePieceChangesIt) {
  Load(MiB(128));
  std::set<Fingerprint> seen = {OnDevice()};
  constexpr size_t kFlips = 8192;
  for (size_t flip = 0; flip < kFlips; ++flip) {
    const size_t part = words_.size() / kFlips;
    const size_t index = flip * part + random_() % part;
    Set(index, words_[index] ^ 1U << flip % 32);
    ASSERT_TRUE(seen.insert(OnDevice()).second) << "word " << index;
  }
  for (size_t distance = 1; distance < words_.size(); distance *= 2) {
    for (const size_t index : {size_t{0}, words_.size() - 1 - distance}) {
      const uint32_t first = words_[index];
      Set(index, words_[index + distance]);
      Set(index + distance, first);
      ASSERT_TRUE(seen.insert(OnDevice()).second) << "words " << index << " + " << distance;
    }
  }
}

}  // namespace
}  // namespace mb::test
