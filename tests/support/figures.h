#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/bytes.h"
#include "tests/support/printers.h"

// What `membroker status --json` and `membroker events --json` print, as plain structs. Parsing
// throws if a field that scripts rely on is missing or has the wrong type.
namespace mb::test {

struct DomainFigures {
  std::string name;
  std::string kind;
  uint64_t generation = 0;
  Bytes min;
  std::optional<Bytes> max;
  Bytes held;
  Bytes cached;
};

struct ClientFigures {
  pid_t pid = 0;
  std::string domain;
  Bytes held;
};

struct DeviceFigures {
  std::string uuid;
  std::string backend;
  Bytes total;
  Bytes budget;
  Bytes held;
  Bytes cached;
  Bytes unmanaged;
  Bytes free;
  uint64_t waiters = 0;
  std::vector<DomainFigures> domains;
  std::vector<ClientFigures> clients;

  // Throws if there is no such domain.
  DomainFigures Domain(const std::string& name) const;
  // Summed over the process's clients.
  Bytes HeldBy(pid_t pid) const;
};

// An absent text is empty.
struct EventRecord {
  uint64_t sequence = 0;
  uint32_t device = 0;
  std::string kind;
  std::optional<pid_t> pid;
  std::string domain;
  std::optional<uint64_t> generation;
  std::optional<Bytes> bytes;
  std::optional<Bytes> requested;
  std::string source;
  std::string reason;
  std::string action;
  std::optional<uint32_t> callback_attempt;
  std::optional<uint32_t> trim_retry_count;
  // The whole line, for JsonAt.
  std::string json;
};

std::vector<DeviceFigures> ParseStatus(const std::string& json);
std::vector<EventRecord> ParseEvents(const std::string& lines);

// Any other value, by JSON pointer ("/devices/0/clients/0/detached"): a string as it is, anything
// else as JSON text, and nothing if it is absent. Throws if `json` is not JSON.
std::optional<std::string> JsonAt(const std::string& json, const std::string& pointer);

}  // namespace mb::test
