// `membroker buffer list` and `rm`.

#include <chrono>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/json.h"
#include "client/cli/base/output.h"
#include "client/cli/rpc/admin_client.h"
#include "common/base/shared_metadata.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/user_id.h"

namespace mb::cli {
namespace {

std::string StateOf(const v1::SharedStatus& buffer) {
  if (buffer.state() == v1::SHARED_STATE_REMOVED) return "removed";
  if (buffer.state() == v1::SHARED_STATE_LOST) return "lost";
  if (buffer.state() != v1::SHARED_STATE_FILLING) {
    const char* lifetime = buffer.evictable() ? "evictable" : "kept";
    return absl::StrCat(buffer.kept() ? lifetime : "sealed", buffer.public_() ? ", public" : "");
  }
  return buffer.waiters() == 0 ? "filling" : "filling, " + Plural(buffer.waiters(), "waiter");
}

std::string UsersOf(const v1::SharedStatus& buffer) {
  if (buffer.has_idle_ms()) {
    return "nobody for " + FormatDuration(std::chrono::milliseconds(buffer.idle_ms()));
  }
  return absl::StrJoin(buffer.users(), ", ", [](std::string* out, const v1::SharedUser& user) {
    absl::StrAppend(out, "pid ", user.pid(), " (", user.user(), ")");
  });
}

}  // namespace

absl::Status ListBuffers(const std::string& socket, bool json) {
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_ASSIGN_OR_RETURN(const v1::ListSharedResponse list, admin->ListShared());
  if (json) return Print(ToJson(list));
  Table table({{"NAME"},
               {"SIZE", Table::kRight},
               {"DEV", Table::kRight},
               {"DOMAIN"},
               {"OWNER"},
               {"STATE"},
               {"OPEN BY"}});
  for (const v1::SharedStatus& buffer : list.buffers()) {
    table.Add({buffer.name(), buffer.has_id() ? FormatBytes(Bytes(buffer.size_bytes())) : "-",
               buffer.has_id() ? absl::StrCat(buffer.device()) : "-", buffer.domain(),
               buffer.owner(), StateOf(buffer), UsersOf(buffer)});
  }
  return Print(table.Take());
}

absl::Status RemoveBuffer(const std::string& socket, const std::string& name,
                          const BufferFlags& flags) {
  MB_RETURN_IF_ERROR(CheckBufferName(name));
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  v1::RemoveSharedRequest request;
  request.set_name(name);
  if (flags.owner) {
    MB_ASSIGN_OR_RETURN(const uint32_t uid, FindUserId(*flags.owner));
    request.set_owner_uid(uid);
  }
  MB_RETURN_IF_ERROR(admin->RemoveShared(request));
  return Print("removed " + Quote(name) + "\n");
}

}  // namespace mb::cli
