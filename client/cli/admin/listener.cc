// `membroker listener add`, `list` and `rm`. A listener is a socket that serves only one domain,
// for containers.

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/flags.h"
#include "client/cli/base/json.h"
#include "client/cli/base/output.h"
#include "client/cli/rpc/admin_client.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::cli {
namespace {

template <typename Request>
absl::StatusOr<Request> ListenerRequest(const std::string& domain, const Flag& folder) {
  Request request;
  MB_ASSIGN_OR_RETURN(*request.mutable_domain(), DomainName(domain));
  if (!folder) return request;
  std::error_code unusable;
  request.set_folder(std::filesystem::absolute(*folder, unusable));
  if (!unusable && Printable(request.folder()) == request.folder()) return request;
  return BadValue("--folder", *folder,
                  "is not the path of a folder; give one like /srv/private/serving");
}

std::string ListenerTable(const v1::ListListenersResponse& list) {
  Table table({{"DOMAIN"}, {"SOCKET"}, {"STATE"}});
  for (const v1::Listener& listener : list.listeners()) {
    table.Add({listener.domain(), listener.socket(),
               listener.problem().empty()
                   ? absl::StrCat("open", listener.configured() ? ", configured" : "")
                   : "closed: " + listener.problem()});
  }
  return table.Take();
}

}  // namespace

absl::Status AddListener(const std::string& socket, const std::string& domain, const Flag& folder) {
  MB_ASSIGN_OR_RETURN(const auto request, ListenerRequest<v1::AddListenerRequest>(domain, folder));
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_ASSIGN_OR_RETURN(const v1::AddListenerResponse response, admin->AddListener(request));
  return Print(Printable(response.listener().socket()) + "\n");
}

absl::Status ListListeners(const std::string& socket, bool json) {
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_ASSIGN_OR_RETURN(const v1::ListListenersResponse list, admin->ListListeners());
  return Print(json ? ToJson(list) : ListenerTable(list));
}

absl::Status RemoveListener(const std::string& socket, const std::string& domain,
                            const Flag& folder) {
  MB_ASSIGN_OR_RETURN(const auto request,
                      ListenerRequest<v1::RemoveListenerRequest>(domain, folder));
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_RETURN_IF_ERROR(admin->RemoveListener(request));
  return Print(absl::StrCat("removed the listener of ", Quote(domain), "\n"));
}

}  // namespace mb::cli
