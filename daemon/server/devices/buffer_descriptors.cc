#include "daemon/server/devices/buffer_descriptors.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/status_macros.h"
#include "daemon/base/log.h"
#include "daemon/server/runtime/systemd.h"

namespace mb::server {
namespace {

constexpr const char* kStoredPrefix = "buffer-";
// systemd would drop a GPU's descriptor if it polled it.
constexpr const char* kStore = "FDSTORE=1\nFDPOLL=0";

void NotifyFdStore(const char* order, ChargeId buffer, int descriptor = -1) {
  const absl::Status status = systemd::Notify(
      absl::StrFormat("%s\nFDNAME=%s%d", order, kStoredPrefix, Raw(buffer)), descriptor);
  if (status.ok()) return;
  LogWarning(absl::StrFormat("the descriptor store missed a change to the shared buffer %d: %s",
                             Raw(buffer), status.message()));
}

// Any other file could shrink under its users' mappings, and kill them.
absl::Status CheckHostSegment(int descriptor, Bytes size) {
  constexpr int kSeals = F_SEAL_GROW | F_SEAL_SHRINK;
  const int seals = fcntl(descriptor, F_GET_SEALS);
  struct stat about {};
  if (seals >= 0 && (seals & kSeals) == kSeals && fstat(descriptor, &about) == 0 &&
      std::cmp_equal(about.st_size, size.count())) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("the descriptor is not that of a segment of %s", FormatBytes(size)));
}

}  // namespace

std::set<ChargeId> BufferDescriptors::TakeStored() {
  for (const auto& [name, descriptor] : systemd::PassedDescriptors()) {
    absl::string_view number = name;
    uint64_t id = 0;
    if (!absl::ConsumePrefix(&number, kStoredPrefix) || !absl::SimpleAtoi(number, &id)) continue;
    inherited_[ChargeId{id}] = std::make_shared<const UniqueFd>(descriptor);
    stored_.insert(ChargeId{id});
  }
  return stored_;
}

void BufferDescriptors::DropUnclaimed() {
  std::set<ChargeId> unclaimed = stored_;
  for (const core::SharedStatus& buffer : broker_.ListShared({.admin = true})) {
    if (buffer.sealed && !buffer.sealed->charged.zero()) unclaimed.erase(buffer.sealed->id);
  }
  for (const ChargeId id : unclaimed) OnRelease(id);
}

void BufferDescriptors::OnSealed(ChargeId buffer) {
  if (!systemd::IsListening() || !stored_.insert(buffer).second) return;
  devices_.Export(buffer, [this, buffer](const absl::StatusOr<device::Descriptor>& found) {
    if (!stored_.contains(buffer)) return;
    if (found.ok()) return NotifyFdStore(kStore, buffer, (*found)->get());
    stored_.erase(buffer);
    if (absl::IsNotFound(found.status())) return;  // It is empty, or has an IPC handle.
    LogWarning(absl::StrFormat("the shared buffer %d is not in the descriptor store: %s",
                               Raw(buffer), found.status().message()));
  });
}

absl::Status BufferDescriptors::HandBack(core::ProcessId process, ChargeId buffer,
                                         UniqueFd descriptor) {
  return broker_.HandBack(process, buffer, [&](const core::Sealed& sealed) -> absl::Status {
    if (devices_.description(sealed.device).backend() == membroker::v1::BACKEND_HOST) {
      MB_RETURN_IF_ERROR(CheckHostSegment(descriptor.get(), sealed.charged));
    }
    if (systemd::IsListening() && stored_.insert(buffer).second) {
      NotifyFdStore(kStore, buffer, descriptor.get());
    }
    inherited_[buffer] = std::make_shared<const UniqueFd>(std::move(descriptor));
    return absl::OkStatus();
  });
}

device::Descriptor BufferDescriptors::OnRelease(ChargeId key) {
  if (stored_.erase(key) > 0) NotifyFdStore("FDSTOREREMOVE=1", key);
  auto entry = inherited_.extract(key);
  return entry.empty() ? nullptr : std::move(entry.mapped());
}

device::Descriptor BufferDescriptors::Find(ChargeId buffer) const {
  const auto found = inherited_.find(buffer);
  return found == inherited_.end() ? nullptr : found->second;
}

}  // namespace mb::server
