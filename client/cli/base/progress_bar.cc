#include "client/cli/base/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "absl/strings/str_format.h"

namespace mb::cli {
namespace {

constexpr int kWidth = 30;
constexpr const char* kErase = "\r\x1b[K";

}  // namespace

bool ProgressBar::Possible() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) == 1 &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

ProgressBar::~ProgressBar() {
  if (drawn_) std::fputs(kErase, stderr);
}

void ProgressBar::Update(double done) {
  const Instant now = SystemClock().Now();
  if (now < next_ || done <= 0) return;
  next_ = After(now, std::chrono::milliseconds(100));
  drawn_ = true;
  const int filled = std::min(static_cast<int>(done * kWidth), kWidth);
  const double taken = std::chrono::duration<double>(now - start_).count();
  absl::FPrintF(stderr, "%s%s [%s%s] %3.0f%%, %.0f s left", kErase, label_,
                std::string(filled, '#'), std::string(kWidth - filled, '.'), done * 100,
                taken * (1 - done) / done);
}

}  // namespace mb::cli
