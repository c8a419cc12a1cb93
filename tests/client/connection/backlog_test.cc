#include "client/connection/backlog.h"

#include <gtest/gtest.h>

namespace mb::connection {
namespace {

TEST(Backlog, KeepsWhatMetALimitOrLostItsReplyAndDropsWhatWasAnswered) {
  for (const absl::Status& first : {absl::OutOfRangeError("at the limit of connections"),
                                    absl::UnavailableError(""), absl::DeadlineExceededError("")}) {
    Backlog backlog;
    absl::Status answer = first;
    int later_sends = 0;
    backlog.Add([&] { return answer; });
    backlog.Add([&] {
      ++later_sends;
      return absl::OkStatus();
    });
    EXPECT_FALSE(backlog.Flush());
    EXPECT_EQ(backlog.outcome(), first);
    EXPECT_EQ(later_sends, 0);

    answer = absl::InvalidArgumentError("");
    EXPECT_TRUE(backlog.Flush());
    EXPECT_EQ(later_sends, 1);
    EXPECT_EQ(backlog.Mark(), 0);
  }
}

}  // namespace
}  // namespace mb::connection
