// BufferPattern, which fills a buffer and notices when its contents change.

#include <gtest/gtest.h>

#include <array>

#include "client/cli/pattern/buffer_pattern.h"
#include "tests/support/test_daemon.h"

namespace mb::cli {
namespace {

using test::TestBackend;

TEST(PatternTest, EachWordDependsOnTheSeedAndItsPlace) {
  std::array<uint32_t, 3> words{};
  FillPattern(words, 7);
  EXPECT_EQ(words, (std::array<uint32_t, 3>{7, 2654435768, 1013904233}));
  EXPECT_EQ(VerifyPattern(words, 7), 0U);
  EXPECT_EQ(VerifyPattern(words, 8), 3U);
}

// The stand-in driver's device memory is host memory too, so the test can spoil it directly.
class BufferPatternTest : public testing::TestWithParam<TestBackend> {};

TEST_P(BufferPatternTest, VerifyCountsTheWordsThatChanged) {
  test::FakeCuda::ForThisProcess();
  const test::TestDaemon daemon({.backend = GetParam()});
  const auto client = membroker::Client::Connect({.socket = daemon.socket()});
  BufferPattern pattern(client, 0);
  const membroker::Buffer buffer = client.Allocate(MiB(66).count() + 1);
  EXPECT_TRUE(absl::IsDataLoss(pattern.Verify(buffer)));
  ASSERT_EQ(pattern.Fill(buffer), absl::OkStatus());
  EXPECT_EQ(pattern.Verify(buffer), absl::OkStatus());

  for (const Bytes place : {Bytes(0), MiB(64) - Bytes(1), MiB(66)}) {
    ++static_cast<unsigned char*>(buffer.data())[place.count()];
  }
  EXPECT_EQ(
      pattern.Verify(buffer),
      absl::DataLossError("the memory changed while it was held: 3 words of 66 MiB are wrong"));
}

INSTANTIATE_TEST_SUITE_P(Backends, BufferPatternTest,
                         testing::Values(TestBackend::kHost, TestBackend::kCuda),
                         [](const auto& test) {
                           return test.param == TestBackend::kHost ? "Host" : "Cuda";
                         });

}  // namespace
}  // namespace mb::cli
