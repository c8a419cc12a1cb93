#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/shared_metadata.h"
#include "daemon/core/api/messages.h"

// The requests and reports of shared buffers. proto/membroker/v1/shared.proto documents the fields,
// and the numbers of the enums equal its own.
namespace mb::core {

enum class SharedMode : uint32_t { kOpen = 1, kCreate, kGetOrCreate };

struct OpenRequest {
  RequestId id{};
  std::string name;
  SharedMode mode = SharedMode::kOpen;
  Duration wait{};
  std::optional<uint32_t> owner;  // The user whose name it is, if not the caller.
};

struct RemoveRequest {
  std::string name;
  std::optional<uint32_t> owner;
  ClientId client{};  // One of the caller's, which remembers `id`, or zero.
  RequestId id{};
};

struct SealRequest {
  SharedUseId use{};
  ChargeId segment{};
  DeviceIndex device = 0;
  Bytes size;
  SharedMetadata metadata;
  bool keep = false;
  bool is_public = false;
  bool evictable = false;
};

// Names either a use to close, or an OpenRequest to undo.
struct CloseRequest {
  RequestId id{};
  SharedUseId use{};
  RequestId undo{};
};

// The facts about a shared buffer that are fixed when its filler seals it, and never change.
struct Sealed {
  ChargeId id{};  // Also the key of its memory, unless it is empty.
  DeviceIndex device = 0;
  Bytes size;
  Bytes charged;
  SharedMetadata metadata;
  bool kept = false;
  bool is_public = false;
  bool evictable = false;
};

enum class SharedState : uint32_t { kFilling = 1, kSealed, kRemoved, kLost };

struct SharedUser {
  uint32_t pid = 0;
  std::string user;
  std::string command;
  std::string domain;
};

struct SharedStatus {
  std::string name;
  SharedState state = SharedState::kFilling;
  std::shared_ptr<const Sealed> sealed;
  std::string domain;
  std::string home;
  std::string owner;
  std::optional<uint32_t> owner_uid;  // Absent if it was made through a listener.
  std::vector<SharedUser> users;
  size_t waiters = 0;
  std::optional<Duration> idle;
};

}  // namespace mb::core
