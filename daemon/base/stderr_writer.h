#pragma once

#include <string>

#include "common/os/unique_fd.h"

namespace mb {

// Writes lines to stderr without ever waiting for its reader. It does not set O_NONBLOCK on stderr
// itself, since other processes share that flag.
// Threads: one at a time.
class StderrWriter {
 public:
  StderrWriter();

  // Whether stderr goes to journald, as $JOURNAL_STREAM tells.
  static bool IsJournald();

  // Returns false if there was no room for any of `line`. If there was room for a part, the rest is
  // written before the next line.
  bool Write(const std::string& line);
  // Tries to write the rest of a partly written line. Returns true if nothing is left.
  bool FlushRest();

 private:
  size_t WriteSome(const std::string& bytes) const;

  bool is_socket_ = false;
  UniqueFd nonblocking_;  // A pipe or terminal opened anew, if that was possible.
  std::string rest_;
};

}  // namespace mb
