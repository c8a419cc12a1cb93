// `membroker hold`: allocates one buffer, fills it with a test pattern, keeps it for a while, and
// verifies it.

#include <unistd.h>

#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/flags.h"
#include "client/cli/base/interrupts.h"
#include "client/cli/base/library_errors.h"
#include "client/cli/base/output.h"
#include "client/cli/pattern/buffer_pattern.h"
#include "client/cli/rpc/admin_client.h"
#include "client/cli/rpc/daemon_liveness.h"
#include "client/cli/rpc/device_selection.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "membroker/interrupt.hpp"

namespace mb::cli {
namespace {

constexpr std::chrono::seconds kRestartTime{5};

struct HoldOptions {
  std::string socket;
  std::string domain;
  SizeSpec size;
  std::optional<SizeSpec> peak;
  std::string device = "0";
  Duration wait{};
  Duration duration = Duration::max();
};

absl::StatusOr<SizeSpec> AmountFlag(const char* flag, const std::string& text,
                                    decltype(&SizeFlag) read) {
  MB_ASSIGN_OR_RETURN(const SizeSpec size, read(flag, text));
  // The number 2^64 - 1 reads as unlimited too, but it is an amount, for the daemon to refuse.
  if (size == SizeSpec() || absl::StrContains(absl::AsciiStrToLower(text), "unlimited")) {
    return BadValue(flag, text, "is not an amount above zero; write it like 512MiB or 25%");
  }
  return size;
}

absl::StatusOr<HoldOptions> ReadHoldOptions(const std::string& domain, const std::string& size,
                                            const HoldFlags& flags) {
  HoldOptions options;
  MB_ASSIGN_OR_RETURN(options.domain, DomainName(domain));
  MB_ASSIGN_OR_RETURN(options.size, AmountFlag("--size", size, AllocationSizeFlag));
  if (flags.peak) {
    MB_ASSIGN_OR_RETURN(options.peak, AmountFlag("--peak", *flags.peak, SizeFlag));
  }
  if (flags.device) {
    MB_ASSIGN_OR_RETURN(options.device, DeviceFlag("--device", *flags.device));
  }
  if (flags.wait) {
    MB_ASSIGN_OR_RETURN(options.wait, TimeFlag("--wait", *flags.wait));
  }
  if (flags.duration) {
    MB_ASSIGN_OR_RETURN(options.duration, TimeFlag("--for", *flags.duration));
  }
  return options;
}

absl::Status CheckAmounts(const HoldOptions& options, Bytes total) {
  const Bytes size = options.size.Resolve(total);
  if (size.zero()) {
    return BadValue("--size", options.size.ToString(),
                    absl::StrFormat("of %s is less than one segment of %s; ask for more",
                                    FormatBytes(total), FormatBytes(kSegmentUnit)));
  }
  if (options.peak && options.peak->Resolve(total) < size) {
    return BadValue("--peak", options.peak->ToString(),
                    absl::StrFormat("is below --size, %s; raise it", FormatBytes(size)));
  }
  return absl::OkStatus();
}

// If the daemon is killed, the allocation waits for the next one. If the daemon is shut down, the
// allocation fails with Unavailable.
absl::StatusOr<membroker::Buffer> AllocateUnlessShutDown(const HoldOptions& options,
                                                         const membroker::Client& client,
                                                         Bytes size, int device) {
  const membroker::InterruptScope scope([&] { return HasShutDown(options.socket); });
  try {
    return client.Allocate(size.count(), {.device = device, .wait = options.wait});
  } catch (const membroker::Error& error) {
    if (error.code() != MEMBROKER_ERROR_CANCELLED) throw;
    return absl::UnavailableError(
        absl::StrFormat("the daemon at %s has shut down", Quote(options.socket)));
  }
}

absl::Status HoldMemory(const HoldOptions& options) {
  // Holds the client and the buffer if the daemon does not answer at the end. Because this static
  // is constructed before the first connection, destroying it at exit does not wait for the daemon.
  static std::optional<std::pair<membroker::Client, membroker::Buffer>> abandoned;

  auto client = membroker::Client::Connect({.socket = options.socket, .domain = options.domain});
  MB_ASSIGN_OR_RETURN(const uint32_t index, FindDevice(client, options.device));
  const int device = membroker::DaemonDevice(index);
  const Bytes total(client.GetDevice(device).total_bytes);
  MB_RETURN_IF_ERROR(CheckAmounts(options, total));
  if (options.peak) {
    // A peak is declared when a client attaches, and only now is its device known.
    client = membroker::Client::Connect({.socket = options.socket,
                                         .domain = options.domain,
                                         .peak = options.peak->Resolve(total).count(),
                                         .devices = {device}});
  }

  const Bytes size = options.size.Resolve(total);
  BufferPattern pattern(client, device);
  MB_ASSIGN_OR_RETURN(membroker::Buffer buffer,
                      AllocateUnlessShutDown(options, client, size, device));
  MB_RETURN_IF_ERROR(CatchInterrupts());
  MB_RETURN_IF_ERROR(pattern.Fill(buffer));
  MB_RETURN_IF_ERROR(
      Print(absl::StrFormat("held %s in %s on device %d (pid %d)\n", FormatBytes(size),
                            Quote(client.domain()), index, getpid())));
  AwaitInterrupt(options.duration);
  MB_RETURN_IF_ERROR(pattern.Verify(buffer));
  AwaitDaemon(options.socket, kRestartTime);
  if (absl::Status daemon = CheckDaemon(options.socket); absl::IsUnavailable(daemon)) {
    abandoned.emplace(std::move(client), std::move(buffer));
    return daemon;
  }
  buffer.Free();
  return absl::OkStatus();
}

}  // namespace

absl::Status Hold(const std::string& socket, const std::string& domain, const std::string& size,
                  const HoldFlags& flags) {
  MB_ASSIGN_OR_RETURN(HoldOptions options, ReadHoldOptions(domain, size, flags));
  // An interrupt needs no clean-up: the daemon drops the requests and charges of a dead process.
  MB_RETURN_IF_ERROR(ExitOnInterrupt("membroker: interrupted before the memory was granted\n"));
  options.socket = ClientSocketPath(socket);
  MB_RETURN_IF_ERROR(CheckDaemon(options.socket));
  return CatchLibraryErrors([&] { return HoldMemory(options); });
}

}  // namespace mb::cli
