#include "common/os/unix_socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"

namespace mb {
namespace {

// The descriptor socket's path is longer than the main one's, so an address may not hold it. It is
// then reached through a descriptor.
bool NeedsAlias(const std::string& path) {
  const std::string main = path.substr(0, path.rfind('.'));
  return !CheckSocketPath(path).ok() && CheckSocketPath(main).ok() &&
         DescriptorSocketPath(main) == path;
}

std::string AliasOf(const UniqueFd& file) { return "/proc/self/fd/" + std::to_string(file.get()); }

// Makes a socket and binds or connects it, as `operation` does.
absl::StatusOr<UniqueFd> OpenUnix(const std::string& name, int type,
                                  int (*operation)(int, const sockaddr*, socklen_t),
                                  const std::string& action) {
  MB_RETURN_IF_ERROR(CheckSocketPath(name));
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path, name.size());
  UniqueFd fd(socket(AF_UNIX, type | SOCK_CLOEXEC, 0));
  if (!fd || TEMP_FAILURE_RETRY(operation(fd.get(), reinterpret_cast<const sockaddr*>(&address),
                                          sizeof address)) != 0) {
    return ErrnoError(errno, action);
  }
  return fd;
}

// Binds a short name in the same folder, and links `path` to that.
absl::StatusOr<UniqueFd> BindByAlias(const std::string& path, int type, const std::string& action) {
  const std::string parent = path.substr(0, path.rfind('/') + 1) + ".";
  const UniqueFd folder(open(parent.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!folder) return ErrnoError(errno, action);
  const std::string draft = AliasOf(folder) + "/.bind-" + std::to_string(getpid());
  MB_ASSIGN_OR_RETURN(UniqueFd fd, OpenUnix(draft, type, bind, action));
  const int error = link(draft.c_str(), path.c_str()) == 0 ? 0 : errno;
  unlink(draft.c_str());
  if (error != 0) return ErrnoError(error, action);
  return fd;
}

// The buffers of one message that has room for one descriptor.
struct Envelope {
  iovec data{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

absl::StatusOr<UniqueFd> ListenUnix(const std::string& path, int type) {
  const std::string action = "cannot listen on " + Quote(path);
  MB_ASSIGN_OR_RETURN(UniqueFd fd, NeedsAlias(path) ? BindByAlias(path, type, action)
                                                    : OpenUnix(path, type, bind, action));
  if (listen(fd.get(), SOMAXCONN) != 0) return ErrnoError(errno, action);
  return fd;
}

absl::StatusOr<UniqueFd> ConnectUnix(const std::string& path, int type) {
  const std::string action = "cannot connect to " + Quote(path);
  if (CheckSocketPath(path).ok()) return OpenUnix(path, type, connect, action);
  // A short relative path may also have grown too long by being made absolute.
  const UniqueFd file(open(path.c_str(), O_PATH | O_CLOEXEC));
  if (!file) return ErrnoError(errno, action);
  return OpenUnix(AliasOf(file), type, connect, action);
}

absl::Status SendPacket(int socket, std::string_view bytes, int descriptor) {
  ssize_t sent = 0;
  if (descriptor < 0) {
    sent = TEMP_FAILURE_RETRY(send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL));
  } else {
    Envelope envelope{.data = {const_cast<char*>(bytes.data()), bytes.size()}};
    const cmsghdr rights{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(envelope.control.data(), &rights, sizeof rights);
    std::memcpy(envelope.control.data() + CMSG_LEN(0), &descriptor, sizeof descriptor);
    sent = TEMP_FAILURE_RETRY(sendmsg(socket, &envelope.header, MSG_NOSIGNAL));
  }
  return sent < 0 ? ErrnoError(errno, "cannot write to the descriptor socket") : absl::OkStatus();
}

absl::StatusOr<Packet> ReceivePacket(int socket, std::span<char> buffer) {
  Envelope envelope{.data = {buffer.data(), buffer.size()}};
  const ssize_t size = TEMP_FAILURE_RETRY(recvmsg(socket, &envelope.header, MSG_CMSG_CLOEXEC));
  if (size < 0) return ErrnoError(errno, "cannot read from the descriptor socket");

  Packet packet{.bytes = {buffer.data(), static_cast<size_t>(size)}};
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    packet.descriptor.Reset(descriptor);
  }
  if (size == 0) return absl::UnavailableError("the descriptor socket was closed");
  if ((envelope.header.msg_flags & MSG_TRUNC) != 0) {
    return absl::InvalidArgumentError("a packet is longer than " + std::to_string(buffer.size()) +
                                      " bytes");
  }
  if ((envelope.header.msg_flags & MSG_CTRUNC) != 0) {
    return ErrnoError(EMFILE, "cannot receive a segment's descriptor");
  }
  return packet;
}

std::string TicketBytes(uint64_t ticket) {
  return {reinterpret_cast<const char*>(&ticket), sizeof ticket};
}

uint64_t TicketOf(std::string_view bytes) {
  uint64_t ticket = 0;
  bytes.copy(reinterpret_cast<char*>(&ticket), sizeof ticket);
  return ticket;
}

absl::Status SendTicket(int socket, uint64_t ticket) {
  return SendPacket(socket, TicketBytes(ticket));
}

absl::StatusOr<TicketMessage> ReceiveTicket(int socket) {
  std::array<char, 1024> buffer{};
  MB_ASSIGN_OR_RETURN(Packet packet, ReceivePacket(socket, buffer));
  if (packet.bytes.size() < sizeof(uint64_t)) {
    return absl::InvalidArgumentError("a ticket must be 8 bytes long");
  }
  return TicketMessage{TicketOf(packet.bytes), std::move(packet.descriptor),
                       Printable(packet.bytes.substr(sizeof(uint64_t)))};
}

}  // namespace mb
