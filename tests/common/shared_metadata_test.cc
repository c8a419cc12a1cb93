#include "common/base/shared_metadata.h"

#include <gtest/gtest.h>

#include "proto/convert_shared.h"

namespace mb {
namespace {

constexpr uint64_t kHuge = uint64_t{1} << 62;

std::string Verdict(const Tensor& tensor, uint64_t size) {
  return CheckMetadata({{tensor}}, Bytes(size)).ToString();
}

TEST(SharedMetadata, ATensorFitsExactlyUpToItsLastByte) {
  const std::vector<std::pair<Tensor, uint64_t>> cases = {
      {{"scalar", "complex128"}, 16},
      {{"dense", "bfloat16", Bytes(6), {3, 5}}, 36},
      {{"transposed", "float32", Bytes(), {3, 5}, {1, 3}}, 60},
      {{"gaps", "bool", Bytes(1), {2, 2}, {10, 2}}, 14},
      {{"broadcast", "float8_e4m3fn", Bytes(), {1000, 4}, {0, 1}}, 4},
      {{"empty", "int64", Bytes(8), {0, 1000}}, 8},
  };
  for (const auto& [tensor, end] : cases) {
    EXPECT_EQ(Verdict(tensor, end), "OK");
    EXPECT_NE(Verdict(tensor, end - 1).find("ends at byte " + std::to_string(end)),
              std::string::npos)
        << tensor.name;
  }
}

TEST(SharedMetadata, EachFaultIsNamed) {
  const std::vector<std::pair<Tensor, std::string>> cases = {
      {{"a", "float32", Bytes(), {kHuge, 4}}, "overflows"},
      {{"a", "int8", Bytes(), {kHuge, kHuge, 0}}, "overflows"},
      {{"a", "int8", Bytes(), {kHuge, 8}, {0, 0}}, "overflows"},
      {{"a", "int8", Bytes(), {1}, {UINT64_MAX}}, "overflows"},
      {{"a", "int8", Bytes(UINT64_MAX), {1}}, "overflows"},
      {{"a", "float32", Bytes(2)}, "multiple of 4"},
      {{"a", "Float"}, "unknown dtype 'Float'; use one of bool, "},
      {{"a", "int8", Bytes(), {1, 1}, {1}}, "2 dimensions and 1 strides"},
      {{"a", "int8", Bytes(), std::vector<uint64_t>(65, 1)}, "65 dimensions"},
      {{std::string(1025, 'n'), "int8"}, "1025 bytes"},
      {{"\xff", "int8"}, "'\\xff' is not text"},
  };
  for (const auto& [tensor, problem] : cases) {
    const std::string verdict = Verdict(tensor, 1024);
    EXPECT_NE(verdict.find(problem), std::string::npos) << verdict;
  }
  const Tensor tied{"a", "int8"};
  EXPECT_EQ(CheckMetadata({{tied, {"b", "int8"}}}, Bytes(1)), absl::OkStatus());
  EXPECT_TRUE(absl::IsInvalidArgument(CheckMetadata({{tied, tied}}, Bytes(1))));
}

TEST(SharedMetadata, TheLargestFitsInOneMessageAndSurvivesIt) {
  SharedMetadata metadata;
  while (metadata.tensors.size() < kMaxTensors) {
    metadata.tensors.push_back({std::to_string(metadata.tensors.size()),
                                "float4_e2m1fn_x2",
                                Bytes(kHuge),
                                {1, 1, 1},
                                {kHuge, kHuge, kHuge}});
  }
  metadata.user_data.assign((kMaxMetadata - WeightOf(metadata)).count(), '\0');
  const Bytes size(kHuge + 1);
  EXPECT_EQ(CheckMetadata(metadata, size), absl::OkStatus());
  EXPECT_LT(ToWire(metadata).ByteSizeLong(), (MiB(4) - KiB(1)).count());
  EXPECT_TRUE(FromWire(ToWire(metadata)) == metadata);

  metadata.user_data += 'x';
  EXPECT_TRUE(absl::IsOutOfRange(CheckMetadata(metadata, size)));
  metadata.user_data.clear();
  metadata.tensors.push_back({"one more", "int8"});
  EXPECT_TRUE(absl::IsOutOfRange(CheckMetadata(metadata, size)));
}

TEST(SharedMetadata, ABuffersNameIsAnyShortText) {
  for (const std::string name : {"a/b c", "\"\n\x1b[2J", "模型", "\xc2\x85"}) {
    EXPECT_EQ(CheckBufferName(name), absl::OkStatus());
  }
  EXPECT_EQ(CheckBufferName(std::string(255, 'n')), absl::OkStatus());
  for (const std::string& name : {std::string(), std::string(256, 'n'), std::string("a\0b", 3),
                                  std::string("\xc0\x80"), std::string("\xed\xa0\x80")}) {
    EXPECT_TRUE(absl::IsInvalidArgument(CheckBufferName(name)));
  }
}

}  // namespace
}  // namespace mb
