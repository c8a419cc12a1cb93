#pragma once

#include "absl/strings/match.h"
#include "absl/strings/string_view.h"

// NVIDIA writes a UUID as "GPU-..." for a whole GPU and as "MIG-..." for a MIG instance. CUDA gives
// only the 16 bytes, which do not tell the two apart.
namespace mb {

inline bool IsMigUuid(absl::string_view uuid) { return absl::StartsWithIgnoreCase(uuid, "MIG-"); }

inline bool IsNvidiaUuid(absl::string_view uuid) {
  return IsMigUuid(uuid) || absl::StartsWithIgnoreCase(uuid, "GPU-");
}

// Whether two UUIDs name the same device, whatever their case and whichever prefix each has.
inline bool SameUuid(absl::string_view a, absl::string_view b) {
  if (a == b) return true;  // Far quicker, and every request names its device.
  const size_t prefix = IsNvidiaUuid(a) && IsNvidiaUuid(b) ? 4 : 0;
  return absl::EqualsIgnoreCase(a.substr(prefix), b.substr(prefix));
}

}  // namespace mb
