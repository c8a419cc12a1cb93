#pragma once

#include <string_view>

namespace mb {

// Whether a domain's full name has the form that the daemon gives to jobs, its temporary child
// domains: it ends in "/job-" and a number, like "vision/job-12".
inline bool IsNamedAsJob(std::string_view name) {
  const size_t end = name.find_last_not_of("0123456789") + 1;
  return end < name.size() && name.substr(0, end).ends_with("/job-");
}

}  // namespace mb
