#include "daemon/state/stored_state.h"

#include <algorithm>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/base/state_file.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::state {
namespace {

constexpr const char* kStateMagic = "membroker-state";
constexpr const char* kFilePrefix = "file.";
constexpr const char* kHasLimitsLine = "configuration has-limits";

std::string Escaped(const std::string& word) {
  return absl::StrReplaceAll(absl::CEscape(word), {{" ", "\\040"}, {"=", "\\075"}});
}

absl::StatusOr<std::string> Unescaped(absl::string_view word) {
  if (std::string text; absl::CUnescape(word, &text)) return text;
  return absl::DataLossError(Quote(std::string(word)) + " has a bad escape");
}

void AppendValues(std::string& line, const char* prefix, const SettingValues& values) {
  for (const auto& [key, value] : values) {
    absl::StrAppend(&line, " ", prefix, Escaped(key), "=", Escaped(value));
  }
}

absl::Status ReadPair(absl::string_view word, SettingValues& values) {
  const size_t sign = word.find('=');
  if (sign != absl::string_view::npos) {
    MB_ASSIGN_OR_RETURN(std::string key, Unescaped(word.substr(0, sign)));
    MB_ASSIGN_OR_RETURN(std::string value, Unescaped(word.substr(sign + 1)));
    if (values.emplace(std::move(key), std::move(value)).second) return absl::OkStatus();
  }
  return absl::DataLossError(Quote(std::string(word)) + " is out of place");
}

absl::Status CheckValues(const SettingValues& values) { return FromValues(values, {}).status(); }

absl::Status ReadDomainWord(absl::string_view word, StoredDomain& domain) {
  if (word == "configured" && !domain.configured) {
    domain.configured.emplace();
  } else if (word == "removed") {
    domain.removed = true;
  } else if (word == "frozen") {
    domain.frozen = true;
  } else {
    const bool of_file = domain.configured && absl::ConsumePrefix(&word, kFilePrefix);
    return ReadPair(word, of_file ? *domain.configured : domain.changed);
  }
  return absl::OkStatus();
}

absl::Status ReadStateLine(absl::string_view line, StoredState& state) {
  if (line == kHasLimitsLine) {
    state.configuration_has_limits = true;
    return absl::OkStatus();
  }
  const std::vector<absl::string_view> words = absl::StrSplit(line, ' ');
  if (words.size() < 2) return absl::DataLossError("it is too short");
  MB_ASSIGN_OR_RETURN(const std::string name, Unescaped(words[1]));
  if (words[0] == "listener" && !state.listeners.contains(name)) {
    SettingValues& fields = state.listeners[name];
    for (size_t i = 2; i < words.size(); ++i) MB_RETURN_IF_ERROR(ReadPair(words[i], fields));
    return absl::OkStatus();
  }
  if (words[0] != "domain" || state.domains.contains(name)) {
    return absl::DataLossError("it is neither a new domain nor a new listener");
  }
  MB_RETURN_IF_ERROR(core::CheckDomainName(name));
  StoredDomain& domain = state.domains[name];
  for (size_t i = 2; i < words.size(); ++i) MB_RETURN_IF_ERROR(ReadDomainWord(words[i], domain));
  MB_RETURN_IF_ERROR(CheckValues(domain.changed));
  return CheckValues(domain.configured.value_or(SettingValues()));
}

std::string StateHeader(uint32_t version, std::string_view lines) {
  return absl::StrFormat("%s %d %08x\n", kStateMagic, version, Checksum(lines));
}

}  // namespace

std::string AddStoredStateHeader(std::string_view lines) {
  return StateHeader(kStoredStateVersion, lines).append(lines);
}

std::string EncodeStoredState(const StoredState& state) {
  std::string lines = state.configuration_has_limits ? absl::StrCat(kHasLimitsLine, "\n") : "";
  for (const auto& [name, domain] : state.domains) {
    absl::StrAppend(&lines, "domain ", Escaped(name), domain.configured ? " configured" : "",
                    domain.removed ? " removed" : "", domain.frozen ? " frozen" : "");
    AppendValues(lines, "", domain.changed);
    if (domain.configured) AppendValues(lines, kFilePrefix, *domain.configured);
    lines += '\n';
  }
  for (const auto& [name, fields] : state.listeners) {
    absl::StrAppend(&lines, "listener ", Escaped(name));
    AppendValues(lines, "", fields);
    lines += '\n';
  }
  return AddStoredStateHeader(lines);
}

absl::StatusOr<StoredState> DecodeStoredState(std::string_view bytes) {
  const size_t start = bytes.find('\n') + 1;
  const std::vector<absl::string_view> header =
      absl::StrSplit(absl::string_view(bytes.data(), start), absl::MaxSplits(' ', 2));
  uint32_t version = 0;
  if (header.size() < 2 || header[0] != kStateMagic || !absl::SimpleAtoi(header[1], &version) ||
      version == 0) {
    return absl::DataLossError("is damaged: it does not begin as a state file does");
  }
  // First, because a newer format may sum other bytes.
  if (version > kStoredStateVersion) {
    return absl::DataLossError(
        absl::StrFormat("is of a newer membrokerd: its format is version %d, and this one reads %d",
                        version, kStoredStateVersion));
  }
  const std::string_view lines = bytes.substr(start);
  if (bytes.substr(0, start) != StateHeader(version, lines)) {
    return absl::DataLossError("is damaged: its checksum is wrong");
  }

  StoredState state;
  for (const absl::string_view line :
       absl::StrSplit(absl::string_view(lines.data(), lines.size()), '\n', absl::SkipEmpty())) {
    if (const absl::Status read = ReadStateLine(line, state); !read.ok()) {
      return absl::DataLossError(absl::StrFormat("is damaged in the line %s: %s",
                                                 Quote(std::string(line)), read.message()));
    }
  }
  if (version == 1) {
    // All that it tells of the configuration is the entries of the domains that were changed.
    state.configuration_has_limits =
        std::any_of(state.domains.begin(), state.domains.end(),
                    [](const auto& domain) { return domain.second.configured.has_value(); });
  }
  return state;
}

}  // namespace mb::state
