#include "common/base/text.h"

#include <gtest/gtest.h>

#include <cerrno>
#include <map>
#include <random>
#include <string>

namespace mb {
namespace {

TEST(TextTest, OrdinaryTextInAnyScriptIsUnchanged) {
  for (const char* text : {"", "train.py --lr=3e-4 \"a b\" 'c' \\n", "größe", "模型", "🚀"}) {
    EXPECT_EQ(Printable(text), text);
  }
}

TEST(TextTest, WhatCouldDriveATerminalOrForgeALineIsEscaped) {
  const std::map<std::string, std::string> cases = {
      {"a\nb\r\t", R"(a\x0ab\x0d\x09)"},
      {"\x1b[2J\x7f", R"(\x1b[2J\x7f)"},
      {std::string("a\0z", 3), R"(a\x00z)"},
      {"\xc2\x9b", R"(\xc2\x9b)"},                     // The one-character form of ESC [.
      {"\xe2\x80\xa8", R"(\xe2\x80\xa8)"},             // A line separator.
      {{'\xe2', '\x80', '\xae'}, R"(\xe2\x80\xae)"}};  // A right-to-left override.
  for (const auto& [text, shown] : cases) EXPECT_EQ(Printable(text), shown);
}

TEST(TextTest, BytesThatAreNotUtf8AreEscaped) {
  const std::map<std::string, std::string> cases = {
      {"\xff", R"(\xff)"},
      {"\xe6\xa8", R"(\xe6\xa8)"},                   // Cut short.
      {"\xe6zz", R"(\xe6zz)"},                       // No continuation.
      {"\xc0\xaf", R"(\xc0\xaf)"},                   // Overlong.
      {"\xe0\x80\xaf", R"(\xe0\x80\xaf)"},           // Overlong.
      {"\xed\xa0\x80", R"(\xed\xa0\x80)"},           // A surrogate.
      {"\xf4\x90\x80\x80", R"(\xf4\x90\x80\x80)"}};  // Past the last code point.
  for (const auto& [text, shown] : cases) EXPECT_EQ(Printable(text), shown);
}

// Text passes through the daemon and then the command line, and each makes it printable.
TEST(TextTest, AnyBytesBecomeOneLineThatASecondPassLeavesAlone) {
  std::mt19937 random(20240609);
  for (int round = 0; round < 20'000; ++round) {
    std::string text(random() % 12, ' ');
    for (char& byte : text) byte = static_cast<char>(random());
    const std::string shown = Printable(text);
    for (const unsigned char byte : shown) ASSERT_TRUE(byte >= 0x20 && byte != 0x7f) << shown;
    ASSERT_EQ(Printable(shown), shown);
  }
}

TEST(TextTest, QuoteShortensLongValues) {
  EXPECT_EQ(Quote("a\n"), R"('a\x0a')");
  const std::string most(256, 'x');
  EXPECT_EQ(Quote(most), "'" + most + "'");
  EXPECT_EQ(Quote(most + "y"), "'" + most + "...'");
}

TEST(TextTest, AnErrnoNamesTheActionAndPicksACode) {
  EXPECT_EQ(ErrnoError(ENOENT, "cannot open 'a'"),
            absl::NotFoundError("cannot open 'a': No such file or directory"));
  EXPECT_TRUE(absl::IsPermissionDenied(ErrnoError(EACCES, "x")));
  EXPECT_TRUE(absl::IsUnavailable(ErrnoError(ECONNREFUSED, "x")));
  EXPECT_NE(ErrnoError(EMFILE, "x").message().find("ulimit -n"), std::string::npos);
}

}  // namespace
}  // namespace mb
