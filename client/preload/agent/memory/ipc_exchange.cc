#include "client/preload/agent/memory/ipc_exchange.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string_view>
#include <utility>

#include "client/connection/fork.h"
#include "client/preload/agent/base/log.h"
#include "client/preload/agent/base/random.h"
#include "common/os/threads.h"
#include "common/os/unix_socket.h"

namespace mb::preload {
namespace {

constexpr std::string_view kMagic = "membroker-ipc-1";
// An importer speaks at once, and is not let hold up the others. An exporter may be slow.
constexpr timeval kImporterTimeout{.tv_sec = 2};
constexpr timeval kExporterTimeout{.tv_sec = 60};

sockaddr_un AbstractAddress(const std::array<char, 16>& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  kMagic.copy(&address.sun_path[1], kMagic.size());
  std::memcpy(&address.sun_path[1 + kMagic.size()], name.data(), name.size());
  return address;
}

void SetTimeout(int socket, const timeval& timeout) {
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(socket, SOL_SOCKET, option, &timeout, sizeof timeout);
  }
}

}  // namespace

struct IpcExchange::HandleContents {
  std::array<char, 16> magic;
  Random socket_name;
  Random secret;
  uint64_t size;
  uint64_t unused;
};

bool IpcExchange::IsOurs(const CUipcMemHandle& handle) {
  return std::string_view(handle.reserved, kMagic.size()) == kMagic;
}

const MappedAllocations::Allocation* IpcExchange::Find(const Link& link) {
  const MappedAllocations::Allocation* found = allocations_.Containing(link.address);
  return found != nullptr && found->id == link.id ? found : nullptr;
}

bool IpcExchange::StartServer() {
  const auto no_fork = connection::HoldOffFork();
  UniqueFd listener(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (!listener || !FillWithRandom(socket_name_)) return false;
  connection::CloseInChild(listener.get(), no_fork);
  const sockaddr_un address = AbstractAddress(socket_name_);
  const auto serve = [this, listening = listener.get()] {
    while (true) {
      const UniqueFd importer(accept4(listening, nullptr, nullptr, SOCK_CLOEXEC));
      if (importer) {
        SendChunks(importer.get());
      } else if (errno == EBADF || errno == ENOTSOCK || errno == EINVAL) {
        return;  // The program has closed the socket.
      } else {
        usleep(10'000);  // It is out of descriptors for now.
      }
    }
  };
  if (bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 || !StartThread("membroker-ipc", serve).ok()) {
    return false;
  }
  listener_ = std::move(listener);
  return true;
}

CUresult IpcExchange::Export(CUdeviceptr address, CUipcMemHandle& handle) {
  static_assert(sizeof(HandleContents) == sizeof handle);
  const auto lock = memory_.Lock();
  const MappedAllocations::Allocation* allocation = allocations_.Containing(address);
  if (allocation == nullptr || allocation->imported) return CUDA_ERROR_INVALID_VALUE;
  if (!listener_ && !StartServer()) return CUDA_ERROR_OPERATING_SYSTEM;
  Random& secret = secrets_[allocation->address];
  if (const auto known = exports_.find(secret);
      known == exports_.end() || known->second.id != allocation->id) {
    exports_.erase(secret);
    if (!FillWithRandom(secret)) return CUDA_ERROR_OPERATING_SYSTEM;
    exports_[secret] = {allocation->address, allocation->id};
  }
  memory_.ForEachMapping(allocation->address, allocation->size,
                         [](VirtualMemory::Mapping& mapping) { mapping.chunk->shared = true; });
  HandleContents contents{.socket_name = socket_name_, .secret = secret, .size = allocation->size};
  kMagic.copy(contents.magic.data(), kMagic.size());
  std::memcpy(&handle, &contents, sizeof handle);
  return CUDA_SUCCESS;
}

void IpcExchange::SendChunks(int socket) {
  SetTimeout(socket, kImporterTimeout);
  Random secret{};
  if (recv(socket, secret.data(), secret.size(), 0) != std::ssize(secret)) return;
  SetTimeout(socket, kExporterTimeout);
  for (size_t offset = 0;; offset += kPieceSize.count()) {
    int descriptor = -1;
    {
      const auto lock = memory_.Lock();
      const auto link = exports_.find(secret);
      const auto* allocation = link == exports_.end() ? nullptr : Find(link->second);
      if (allocation == nullptr || offset >= allocation->size) return;
      const Chunk& chunk = *memory_.mapping(allocation->address + offset).chunk;
      if (cuda_.MemExportToShareableHandle(&descriptor, chunk.physical.value_or(0),
                                           CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                           0) != CUDA_SUCCESS) {
        return;
      }
    }
    const UniqueFd exported(descriptor);
    if (!SendPacket(socket, "chunk", descriptor).ok()) return;
  }
}

CUresult IpcExchange::Open(const CUipcMemHandle& handle, CUdeviceptr& address) {
  HandleContents contents{};
  std::memcpy(&contents, &handle, sizeof handle);
  DriverApi::ContextAndDevice current;
  if (const CUresult found = cuda_.Current(current); found != CUDA_SUCCESS) return found;
  const auto open_again = [&] {
    const auto link = imports_.find(contents.secret);
    if (link == imports_.end() || Find(link->second) == nullptr) return false;
    ++link->second.opens;
    address = link->second.address;
    return true;
  };
  auto lock = memory_.Lock();
  if (listener_ && contents.socket_name == socket_name_) return CUDA_ERROR_INVALID_CONTEXT;
  if (open_again()) return CUDA_SUCCESS;
  lock.unlock();

  // The chunks come without the lock, since the exporter may be opening a handle of ours meanwhile.
  const UniqueFd exporter(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const sockaddr_un name = AbstractAddress(contents.socket_name);
  if (!exporter) return CUDA_ERROR_OPERATING_SYSTEM;
  SetTimeout(exporter.get(), kExporterTimeout);
  if (TEMP_FAILURE_RETRY(
          connect(exporter.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name)) != 0 ||
      !SendPacket(exporter.get(), {contents.secret.data(), contents.secret.size()}).ok()) {
    PrintLine(
        "cannot open an IPC handle, because the process that made it has ended or is in another "
        "network namespace; in that case run it with --no-spill");
    return CUDA_ERROR_INVALID_VALUE;
  }
  std::vector<Handle> imported;
  CUresult result = CUDA_SUCCESS;
  while (result == CUDA_SUCCESS && imported.size() * kPieceSize.count() < contents.size) {
    std::array<char, 8> buffer{};
    const absl::StatusOr<Packet> packet = ReceivePacket(exporter.get(), buffer);
    Handle physical = 0;
    result = !packet.ok() || !packet->descriptor
                 ? CUDA_ERROR_INVALID_VALUE
                 : cuda_.MemImportFromShareableHandle(
                       &physical, reinterpret_cast<void*>(intptr_t{packet->descriptor.get()}),
                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (result == CUDA_SUCCESS) imported.push_back(physical);
  }

  lock.lock();
  size_t used = 0;
  if (result == CUDA_SUCCESS && !open_again()) {
    MappedAllocations::Allocation allocation{.size = contents.size,
                                             .context = current.context,
                                             .device = current.device,
                                             .imported = true};
    result = allocations_.Add(allocation, [&](Bytes left, Chunk& chunk, Bytes& size) {
      chunk.physical = imported[used++];
      size = std::min(left, kPieceSize);
      return CUDA_SUCCESS;
    });
    if (result == CUDA_SUCCESS)
      imports_[contents.secret] = {address = allocation.address, allocation.id, 1};
  }
  for (; used < imported.size(); ++used) cuda_.MemRelease(imported[used]);
  return result;
}

bool IpcExchange::Close(CUdeviceptr address) {
  const auto lock = memory_.Lock();
  for (auto link = imports_.begin(); link != imports_.end(); ++link) {
    if (link->second.address != address || Find(link->second) == nullptr) continue;
    if (--link->second.opens > 0) return false;
    imports_.erase(link);
    return true;
  }
  return false;
}

}  // namespace mb::preload
