// `membroker buffer put` and `get`, which copy between a file and a shared buffer.

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/flags.h"
#include "client/cli/base/interrupts.h"
#include "client/cli/base/library_errors.h"
#include "client/cli/base/output.h"
#include "client/cli/base/progress_bar.h"
#include "client/cli/base/user_files.h"
#include "client/cli/pattern/buffer_pattern.h"
#include "client/cli/rpc/admin_client.h"
#include "client/cli/rpc/device_selection.h"
#include "common/base/shared_metadata.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/driver.h"
#include "common/os/socket_path.h"
#include "common/os/user_id.h"
#include "membroker/shared.hpp"

namespace mb::cli {
namespace {

using membroker::SharedBuffer;

constexpr Bytes kChunkSize = MiB(8);

// Fills or consumes one chunk of host memory.
using ChunkHandler = absl::FunctionRef<absl::Status(std::span<std::byte>)>;

enum class Direction { kPut, kGet };

absl::Status ForEachChunk(const membroker::SharedInfo& buffer, ChunkHandler handle_chunk) {
  ProgressBar progress(FormatBytes(Bytes(buffer.size_bytes)));
  const std::span all(static_cast<std::byte*>(buffer.data), buffer.size_bytes);
  for (size_t done = 0; done < all.size(); done += kChunkSize.count()) {
    progress.Update(static_cast<double>(done) / static_cast<double>(all.size()));
    MB_RETURN_IF_ERROR(
        handle_chunk(all.subspan(done, std::min(kChunkSize.count(), all.size() - done))));
  }
  return absl::OkStatus();
}

// Calls `handle_chunk` for each chunk of the buffer, in order. GPU memory is staged through host
// memory.
absl::Status Transfer(const membroker::Client& client, const membroker::SharedInfo& buffer,
                      Direction direction, ChunkHandler handle_chunk) {
  if (buffer.size_bytes == 0 || client.GetDevice(buffer.device).backend == MEMBROKER_BACKEND_HOST) {
    return ForEachChunk(buffer, handle_chunk);
  }
  MB_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  MB_ASSIGN_OR_RETURN(CUcontext context, RetainContext(*driver, buffer.device));
  const ScopedContext scope(*driver, context);
  std::vector<std::byte> staging(kChunkSize.count());
  return ForEachChunk(buffer, [&](std::span<std::byte> chunk) {
    const auto address = reinterpret_cast<CUdeviceptr>(chunk.data());
    const std::span host = std::span(staging).first(chunk.size());
    if (direction == Direction::kPut) {
      MB_RETURN_IF_ERROR(handle_chunk(host));
      return driver->Check(driver->MemcpyHtoD(address, host.data(), host.size()), "cuMemcpyHtoD");
    }
    MB_RETURN_IF_ERROR(
        driver->Check(driver->MemcpyDtoH(host.data(), address, host.size()), "cuMemcpyDtoH"));
    return handle_chunk(host);
  });
}

absl::StatusOr<Duration> ReadWaitFlag(const BufferFlags& flags) {
  return flags.wait ? TimeFlag("--wait", *flags.wait) : Duration();
}

std::string HomeDomainOf(const v1::ListSharedResponse& list, const std::string& name,
                         uint32_t owner) {
  for (const v1::SharedStatus& buffer : list.buffers()) {
    if (buffer.name() == name && buffer.state() != v1::SHARED_STATE_REMOVED &&
        (!buffer.has_owner_uid() || buffer.owner_uid() == owner)) {
      return buffer.home();
    }
  }
  return "";
}

// A client of any domain can read a buffer, so this tries the user's default domain first. If the
// user may not join that, it joins `home`, the buffer's own domain.
membroker::Client ConnectToRead(const std::string& socket, const std::string& home) {
  try {
    return membroker::Client::Connect({.socket = ClientSocketPath(socket)});
  } catch (const membroker::Error& error) {
    if (error.code() != MEMBROKER_ERROR_PERMISSION_DENIED) throw;
    return membroker::Client::Connect({.socket = ClientSocketPath(socket), .domain = home});
  }
}

}  // namespace

absl::Status PutBuffer(const std::string& socket, const std::string& name, const std::string& path,
                       const BufferFlags& flags) {
  MB_RETURN_IF_ERROR(CheckBufferName(name));
  MB_ASSIGN_OR_RETURN(const std::string domain, flags.domain ? DomainName(*flags.domain) : "");
  MB_ASSIGN_OR_RETURN(const std::string device, DeviceFlag("--device", flags.device.value_or("0")));
  MB_ASSIGN_OR_RETURN(const Duration wait, ReadWaitFlag(flags));
  // An interrupt needs no clean-up: the daemon drops the claim and the memory of a dead process.
  MB_RETURN_IF_ERROR(ExitOnInterrupt("membroker: interrupted\n"));
  MB_RETURN_IF_ERROR(CheckDaemon(socket));

  return CatchLibraryErrors([&]() -> absl::Status {
    const auto client =
        membroker::Client::Connect({.socket = ClientSocketPath(socket), .domain = domain});
    MB_ASSIGN_OR_RETURN(const uint32_t index, FindDevice(client, device));
    SharedBuffer buffer = SharedBuffer::Create(client, name);
    const Bytes limit(client.GetUsage(membroker::DaemonDevice(index)).limit_bytes);
    MB_ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path, limit));
    const uint64_t size = file.size().count();
    buffer.Allocate(size, {.tensors = {{.dtype = "uint8", .shape = {size}}}},
                    {.device = membroker::DaemonDevice(index), .wait = wait});
    MB_RETURN_IF_ERROR(Transfer(client, buffer.info(), Direction::kPut,
                                [&](std::span<std::byte> chunk) { return file.Read(chunk); }));
    MB_RETURN_IF_ERROR(file.Finish());
    buffer.Seal({.keep = true, .is_public = flags.is_public});
    buffer.Close();
    return Print(absl::StrFormat("put %s, %s, in %s on device %d\n", Quote(name),
                                 FormatBytes(file.size()), Quote(client.domain()), index));
  });
}

absl::Status GetBuffer(const std::string& socket, const std::string& name, const std::string& path,
                       const BufferFlags& flags) {
  MB_RETURN_IF_ERROR(CheckBufferName(name));
  MB_ASSIGN_OR_RETURN(const Duration wait, ReadWaitFlag(flags));
  MB_RETURN_IF_ERROR(ExitOnInterrupt("membroker: interrupted\n"));
  MB_ASSIGN_OR_RETURN(const uint32_t owner, flags.owner ? FindUserId(*flags.owner) : geteuid());
  std::signal(SIGXFSZ, SIG_IGN);
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_ASSIGN_OR_RETURN(const v1::ListSharedResponse list, admin->ListShared());

  return CatchLibraryErrors([&]() -> absl::Status {
    const membroker::Client client = ConnectToRead(socket, HomeDomainOf(list, name, owner));
    const SharedBuffer buffer = SharedBuffer::OpenOf(client, flags.owner.value_or(""), name, wait);
    OutputFile file;
    MB_RETURN_IF_ERROR(file.Open(path));
    if (file.needs_cleanup()) MB_RETURN_IF_ERROR(CatchInterrupts());
    MB_RETURN_IF_ERROR(
        Transfer(client, buffer.info(), Direction::kGet, [&](std::span<std::byte> chunk) {
          return AwaitInterrupt({}) ? absl::AbortedError("interrupted") : file.Write(chunk);
        }));
    return file.Commit();
  });
}

}  // namespace mb::cli
