#include "daemon/server/services/listener_service.h"

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/server/services/answer_once_stored.h"
#include "daemon/server/services/operator_calls.h"

namespace mb::server {
namespace {

v1::Listener ListenerToWire(const Listeners::Info& info) {
  v1::Listener wire;
  wire.set_domain(info.spec.domain);
  wire.set_folder(info.spec.folder);
  wire.set_socket(ListenerSocket(info.spec.folder));
  wire.set_configured(info.configured);
  wire.set_problem(Printable(std::string(info.problem.message())));
  return wire;
}

}  // namespace

void ListenerService::AddTo(Routes& routes) {
  routes.Add(this, &ListenerService::Add);
  routes.Add(this, &ListenerService::List);
  routes.Add(this, &ListenerService::Remove);
}

absl::Status ListenerService::Add(const CallPtr& call, const v1::AddListenerRequest& wire) {
  const core::Peer& peer = call->identity().peer;
  MB_RETURN_IF_ERROR(CheckOperator(peer, "add listeners"));
  MB_ASSIGN_OR_RETURN(const Listeners::Info info, listeners_.Add({wire.domain(), wire.folder()}));
  LogChange(peer, "added a listener to", wire.domain());
  v1::AddListenerResponse response;
  *response.mutable_listener() = ListenerToWire(info);
  AnswerOnceStored(store_, call, response);
  return absl::OkStatus();
}

absl::Status ListenerService::List(const Identity& identity,
                                   const v1::ListListenersRequest& /*wire*/,
                                   v1::ListListenersResponse& response) {
  MB_RETURN_IF_ERROR(CheckOperator(identity.peer, "list listeners"));
  for (const Listeners::Info& info : listeners_.List()) {
    *response.add_listeners() = ListenerToWire(info);
  }
  return absl::OkStatus();
}

absl::Status ListenerService::Remove(const CallPtr& call, const v1::RemoveListenerRequest& wire) {
  const core::Peer& peer = call->identity().peer;
  MB_RETURN_IF_ERROR(CheckOperator(peer, "remove listeners"));
  MB_RETURN_IF_ERROR(listeners_.Remove({wire.domain(), wire.folder()}));
  LogChange(peer, "removed a listener of", wire.domain());
  AnswerOnceStored(store_, call, v1::RemoveListenerResponse());
  return absl::OkStatus();
}

}  // namespace mb::server
