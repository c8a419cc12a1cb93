#pragma once

#include <string>
#include <utility>

#include "common/base/clock.h"
#include "common/events/event.h"
#include "daemon/core/reclaim/shortage.h"

namespace mb::core {

// What has been in a waiter's way, in words, for the records of its wait.
class WaitCauses {
 public:
  // The facts that decide what sort of cause there is.
  struct Sort {
    FailureReason reason = FailureReason::kNoRoom;
    SpillProspect prospect = SpillProspect::kNone;
    bool held_for_peaks = false;
    // These are only compared, and may dangle.
    const void* limit = nullptr;
    const void* kept_for = nullptr;

    bool operator==(const Sort&) const = default;
  };

  bool IsPresent(const Sort& sort) const { return sort == sort_; }
  void Change(const Sort& sort, std::string cause, Instant now) {
    if (IsPresentLongest(now)) {
      longest_ = std::move(present_);
      longest_for_ = now - since_;
    }
    sort_ = sort;
    present_ = std::move(cause);
    since_ = now;
  }

  // Both are empty if the request has not had to wait.
  const std::string& present() const { return present_; }
  const std::string& Longest(Instant now) const {
    return IsPresentLongest(now) ? present_ : longest_;
  }

 private:
  bool IsPresentLongest(Instant now) const {
    return !present_.empty() && now - since_ >= longest_for_;
  }

  Sort sort_;
  std::string present_;
  Instant since_{};
  std::string longest_;  // Of the earlier causes.
  Duration longest_for_{};
};

}  // namespace mb::core
