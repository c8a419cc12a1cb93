#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/bytes.h"
#include "common/base/clock.h"
#include "common/base/device_list.h"
#include "common/base/size_spec.h"
#include "tests/support/printers.h"

namespace mb {
namespace {

using std::chrono::hours;
using std::chrono::milliseconds;
using std::chrono::minutes;
using std::chrono::seconds;

constexpr uint64_t kHalfRange = uint64_t{1} << 63;

Bytes SizeOn(const std::string& text, Bytes device = GiB(8)) {
  const absl::StatusOr<SizeSpec> size = ParseSize(text);
  EXPECT_TRUE(size.ok()) << size.status();
  return size.value_or(SizeSpec()).Resolve(device);
}

void ExpectRefusal(const absl::Status& status, const std::string& text, const char* remedy) {
  EXPECT_TRUE(absl::IsInvalidArgument(status)) << "'" << text << "': " << status;
  EXPECT_TRUE(absl::StrContains(status.message(), "'" + text + "'")) << status;
  EXPECT_TRUE(absl::StrContains(status.message(), remedy)) << status;
}

TEST(BytesTest, ArithmeticSaturates) {
  EXPECT_EQ(Bytes(kHalfRange) + Bytes(kHalfRange), Bytes::Unlimited());
  EXPECT_EQ(Bytes(kHalfRange) * 2, Bytes::Unlimited());
  EXPECT_EQ(GiB(2) - GiB(3), Bytes());
  EXPECT_EQ(GiB(3) - GiB(2) + MiB(512) * 2, GiB(2));
}

TEST(BytesTest, RoundsToSegmentsWithoutWrapping) {
  EXPECT_EQ(RoundUp(Bytes(0), kSegmentUnit), Bytes(0));
  EXPECT_EQ(RoundUp(Bytes(1), kSegmentUnit), MiB(2));
  EXPECT_EQ(RoundUp(Bytes(kHalfRange), kSegmentUnit), Bytes(kHalfRange));
  EXPECT_EQ(RoundUp(Bytes(UINT64_MAX - 1), kSegmentUnit), Bytes::Unlimited());
  EXPECT_EQ(RoundDown(MiB(4) - Bytes(1), kSegmentUnit), MiB(2));
}

TEST(BytesTest, FormatsInTheLargestUnitThatFits) {
  const std::map<Bytes, std::string> cases = {{Bytes(0), "0 B"},
                                              {Bytes(1000), "1000 B"},
                                              {Bytes(1536), "1.5 KiB"},
                                              {MiB(1) - Bytes(1), "1 MiB"},
                                              {MiB(100), "100 MiB"},
                                              {GiB(1) - Bytes(1), "1 GiB"},
                                              {MiB(1280), "1.25 GiB"},
                                              {GiB(80) + MiB(2), "80.002 GiB"},
                                              {Bytes(kHalfRange), "8 EiB"},
                                              {Bytes::Unlimited(), "16 EiB"}};
  for (const auto& [size, text] : cases) EXPECT_EQ(FormatBytes(size), text);
}

TEST(SizeTest, ReadsEveryDocumentedForm) {
  const std::map<std::string, Bytes> cases = {{"512MiB", MiB(512)},
                                              {"4Gi", GiB(4)},
                                              {"4G", GiB(4)},
                                              {"0.5 gib", MiB(512)},
                                              {"4GB", Bytes(4'000'000'000)},
                                              {"25%", GiB(2)},
                                              {"12345", Bytes(12345)},
                                              {"0", Bytes(0)},
                                              {"unlimited", Bytes::Unlimited()},
                                              {"7 B", Bytes(7)},
                                              {"3k", KiB(3)},
                                              {"3kB", Bytes(3000)},
                                              {"2T", GiB(2048)},
                                              {" 1.5G\r", MiB(1536)}};
  for (const auto& [text, size] : cases) EXPECT_EQ(SizeOn(text), size) << text;
}

TEST(SizeTest, LetterCaseAndLeadingZerosChangeNothing) {
  for (const char* text : {"08G", "8g", "8GIB", "8gIb", "008.000Gi"}) {
    EXPECT_EQ(SizeOn(text), GiB(8)) << text;
  }
  EXPECT_EQ(SizeOn("010"), Bytes(10));
  EXPECT_EQ(SizeOn("8gb"), Bytes(8'000'000'000));
  EXPECT_EQ(SizeOn("UnLimited"), Bytes::Unlimited());
}

TEST(SizeTest, AnythingElseIsRefusedByName) {
  for (const char* text :
       {"",    " ",     "-1",     "-0",  "+1",   "1,5G",  "1_000", "G",
        "1.G", "1..5G", "1.5.0G", "1e9", "0x10", "4 G B", "4GiBs", "4Gbit",
        "4X",  "nan",   "inf",    "%",   "-5%",  "5%%",   "1G 1M", "unlimited!"}) {
    ExpectRefusal(ParseSize(text).status(), text, "512MiB");
  }
  ExpectRefusal(ParseSize("1.5").status(), "1.5", "add a unit");
}

TEST(SizeTest, TheWholeRangeIsExactAndMoreIsRefused) {
  EXPECT_EQ(SizeOn("1"), Bytes(1));
  EXPECT_EQ(SizeOn("9223372036854775808"), Bytes(kHalfRange));
  EXPECT_EQ(SizeOn("8EiB"), Bytes(kHalfRange));
  EXPECT_EQ(SizeOn("18446744073709551614"), Bytes(UINT64_MAX - 1));
  EXPECT_EQ(SizeOn("18446744073709551615"), Bytes::Unlimited());
  for (const char* text : {"18446744073709551616", "16EiB", "17179869184G", "19EB",
                           "999999999999999999999999999999999999E"}) {
    ExpectRefusal(ParseSize(text).status(), text, "below 16 EiB");
  }
  EXPECT_FALSE(ParseSize(std::string(200, '9')).ok());
}

TEST(SizeTest, AShareIsWholeSegmentsOfTheDevice) {
  EXPECT_EQ(SizeOn("12.5 %", GiB(80)), GiB(10));
  EXPECT_EQ(SizeOn("50%", MiB(6)), MiB(2));
  EXPECT_EQ(SizeOn("100%", MiB(5)), MiB(5));
  EXPECT_EQ(SizeOn("0%"), Bytes(0));
  EXPECT_EQ(SizeOn("50%", Bytes(kHalfRange)), Bytes(kHalfRange / 2));
  for (const char* text : {"101%", "100.0001%"}) {
    ExpectRefusal(ParseSize(text).status(), text, "at most 100%");
  }
}

TEST(SizeTest, WhatIsPrintedReadsBack) {
  std::mt19937_64 random(20240607);
  for (int round = 0; round < 20'000; ++round) {
    const Bytes size(random() >> random() % 64);
    ASSERT_EQ(SizeOn(absl::StrCat(size.count())), size);

    // Printing rounds, but never so much that two segment counts below a TiB look alike.
    const Bytes segments = kSegmentUnit * (random() % (uint64_t{1} << 19));
    const Bytes read = SizeOn(SizeSpec(segments).ToString());
    ASSERT_EQ(RoundDown(read + MiB(1), kSegmentUnit), segments) << FormatBytes(segments);

    const SizeSpec share = SizeSpec::Share(static_cast<uint32_t>(random() % SizeSpec::kWhole + 1));
    ASSERT_EQ(ParseSize(share.ToString()).value_or(SizeSpec()), share) << share.ToString();
  }
  EXPECT_EQ(SizeOn(SizeSpec::Unlimited().ToString()), Bytes::Unlimited());
}

TEST(SizeTest, ASmallLimitWithoutAUnitIsRefusedWithWhatWasLikelyMeant) {
  const std::map<std::string, const char*> cases = {
      {"30", "30G or 30%"},    {"1.0", "1.0G or 100%"}, {"0.5", "0.5G or 50%"},
      {"100", "100G or 100%"}, {"8192", "8192M"},       {"2097151", "2097151M"}};
  for (const auto& [text, remedy] : cases)
    ExpectRefusal(ParseSizeLimit(text).status(), text, remedy);
  for (const char* text : {"0", "0.0", "2097152", "30B", "8k", "30G", "30%", "unlimited"}) {
    EXPECT_EQ(ParseSizeLimit(text).value_or(SizeSpec(Bytes(1))), ParseSize(text).value()) << text;
  }
}

TEST(DeviceListTest, ReadsIndexesUuidsAndAll) {
  using Names = std::vector<std::string>;
  EXPECT_EQ(ParseDeviceList("0, GPU-a ,2").value(), (Names{"0", "GPU-a", "2"}));
  EXPECT_EQ(ParseDeviceList(" All").value(), Names());
  for (const char* text : {"", "0,,1", "0,", "-1", "all,0"}) {
    ExpectRefusal(ParseDeviceList(text).status(), text, "0,1 or all");
  }
}

TEST(TimeTest, ReadsEveryDocumentedForm) {
  const std::map<std::string, Duration> cases = {{"250ms", milliseconds(250)},
                                                 {"30s", seconds(30)},
                                                 {"5m", minutes(5)},
                                                 {"2h", hours(2)},
                                                 {"1.5M", seconds(90)},
                                                 {"0.25 s", milliseconds(250)},
                                                 {"08s", seconds(8)},
                                                 {"0", seconds(0)},
                                                 {"1h30m", minutes(90)},
                                                 {"5m 10s", seconds(310)},
                                                 {"5min", minutes(5)},
                                                 {"5 sec", seconds(5)},
                                                 {"1d", hours(24)},
                                                 {"2 days 1 hour", hours(49)},
                                                 {"1s500ms", milliseconds(1500)},
                                                 {"Unlimited", Duration::max()}};
  for (const auto& [text, span] : cases) {
    EXPECT_EQ(ParseDuration(text).value_or(Duration(-1)), span) << text;
  }
}

TEST(TimeTest, AnythingElseIsRefusedByName) {
  for (const char* text :
       {"", "5", "-1s", "1,5s", "s", "5y", "1h30", "30m1h", "1m1m", "1h-5m", "1h,5m"}) {
    ExpectRefusal(ParseDuration(text).status(), text, "250ms");
  }
  ExpectRefusal(ParseDuration("9223372037s").status(), "9223372037s", "292 years");
  ExpectRefusal(ParseDuration("106751d 24h").status(), "106751d 24h", "292 years");
}

TEST(TimeTest, WhatIsPrintedBelowAMinuteReadsBackToATenthOfASecond) {
  std::mt19937_64 random(20240608);
  for (int round = 0; round < 5'000; ++round) {
    const milliseconds span(random() % 60'000);
    const milliseconds shown = span < seconds(1) ? span : span - span % 100;
    ASSERT_EQ(ParseDuration(FormatDuration(span)).value_or(Duration(-1)), shown) << span.count();
  }
}

TEST(TimeTest, LongSpansShowTwoUnits) {
  EXPECT_EQ(FormatDuration(seconds(310)), "5m 10s");
  EXPECT_EQ(FormatDuration(minutes(125) + seconds(59)), "2h 5m");
}

TEST(TimeTest, ADeadlinePastTheClocksEndIsNever) {
  const Instant start(hours(1));
  EXPECT_EQ(After(start, seconds(5)), start + seconds(5));
  EXPECT_EQ(After(start, Duration::max()), kNever);
}

}  // namespace
}  // namespace mb
