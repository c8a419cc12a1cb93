#pragma once

#include <cuda.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "common/base/bytes.h"
#include "tests/support/child.h"
#include "tests/support/paths.h"
#include "tests/support/sanitized.h"

namespace mb::test {

// A running gpu_client, whose commands client_main.cc lists. Each call takes a command's words.
class GpuClient : public Child {
 public:
  explicit GpuClient(const Environment& environment = {})
      : Child({TestProgram("gpu_client")}, {.environment = environment}) {}
  // For a gpu_client that was started in some other way.
  explicit GpuClient(Child process) : Child(std::move(process)) {}

  template <typename... Words>
  void Send(const Words&... words) {
    std::ostringstream line;
    ((line << Text(words) << ' '), ...);
    WriteLine(line.str());
  }

  template <typename... Words>
  std::string Ask(const Words&... words) {
    Send(words...);
    const std::optional<std::string> answer = ReadLine();
    if (!answer) throw std::runtime_error("gpu_client gave no answer:\n" + err());
    return *answer;
  }

  // Throws unless the answer is "ok".
  template <typename... Words>
  void Do(const Words&... words) {
    const std::string answer = Ask(words...);
    if (answer != "ok") throw std::runtime_error("gpu_client answered " + answer + "\n" + err());
  }

 private:
  static uint64_t Text(Bytes size) { return size.count(); }
  static std::string Text(const CUipcMemHandle& handle) {
    return absl::BytesToHexString({handle.reserved, sizeof handle.reserved});
  }
  template <typename Word>
  static const Word& Text(const Word& word) {
    return word;
  }
};

// The command line of examples/raw_client.py.
inline Arguments RawClientExample() {
  // The distribution's grpcio serves only the distribution's interpreter.
  const bool has_grpc =
      RunProgram({"python3", "-c", "import grpc, google.protobuf"}).exit_code == 0;
  Arguments command = {has_grpc ? "python3" : "/usr/bin/python3", "-B",
                       BuildPath("examples/raw_client.py")};
  if (kSanitized) command.insert(command.begin(), TestProgram("host"));
  return command;
}

}  // namespace mb::test
