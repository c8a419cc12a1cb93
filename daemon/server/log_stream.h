#pragma once

#include <string>

#include "common/os/unique_fd.h"

namespace mb::server {

// Writes lines to stderr without ever waiting for its reader. It leaves stderr's own flags alone,
// since other processes share those.
// Threads: one at a time.
class LogStream {
 public:
  LogStream();

  // Whether stderr is the stream that $JOURNAL_STREAM names.
  static bool IsJournal();

  // Returns false if there was no room for any of `line`. If there was for a part, the rest goes
  // before the next line.
  bool Write(const std::string& line);
  // Returns whether no part of a line is left.
  bool Finish();

 private:
  size_t WriteSome(const std::string& bytes) const;

  bool is_socket_ = false;
  UniqueFd unblocked_;  // A pipe or terminal opened anew, if that was possible.
  std::string rest_;
};

}  // namespace mb::server
