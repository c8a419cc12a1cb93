#include "daemon/server/client_links.h"

#include <utility>

namespace mb::server {
namespace {

namespace v1 = ::membroker::v1;

constexpr Duration kReportTime = std::chrono::milliseconds(200);
constexpr size_t kMaxUnreadNotices = 1024;

}  // namespace

void ClientLinks::Listen(core::Caller caller, const CallPtr& stream) {
  Link& link = LinkOf(caller);
  EndStream(link, absl::AbortedError("a newer Listen stream replaced this one"));
  link.stream = stream;
  stream->OnAbandoned([this, &link] { EndStream(link, absl::CancelledError()); });
  v1::Notice first;
  first.set_run_id(broker_.run_id());
  stream->Send(first);
  v1::Notice wanted;
  for (const ChargeId id : broker_.WantedFrom(caller)) {
    wanted.mutable_descriptors_wanted()->add_ids(Raw(id));
  }
  if (wanted.has_descriptors_wanted()) stream->Send(wanted);
  broker_.SetOffer(caller, link.offer).IgnoreError();
}

void ClientLinks::SetOffer(core::Caller caller, core::Offer offer) {
  Link& link = LinkOf(caller);
  link.offer = offer;
  if (link.stream) broker_.SetOffer(caller, offer).IgnoreError();
}

absl::Status ClientLinks::SetReport(core::Caller caller, const v1::ClientReport& report,
                                    Allotment& allotment) {
  Link& link = LinkOf(caller);
  link.report.reset();
  link.report_room.reset();
  const absl::StatusOr<Lease> room = allotment.Take(Resource::kReportBytes, report.SpaceUsedLong());
  if (room.ok()) {
    link.report = report;
    link.report_room = *room;
  }
  link.report_wanted = false;
  StopAwaiting(caller.client);
  return room.status();
}

void ClientLinks::Notify(ClientId client, const v1::Notice& notice) {
  const auto found = links_.find(client);
  if (found == links_.end() || !found->second.stream) return;
  const CallPtr& stream = found->second.stream;
  stream->Send(notice);
  if (stream->backlog() != kMaxUnreadNotices) return;
  loop_.Post([this, client, stream] {
    const auto link = links_.find(client);
    if (link == links_.end() || link->second.stream != stream) return;
    EndStream(link->second, absl::AbortedError("too many notices went unread; listen again"));
  });
}

void ClientLinks::CollectReports(std::function<void()> done) {
  v1::Notice wanted;
  wanted.mutable_report_wanted();
  for (auto& [client, link] : links_) {
    if (!link.stream || std::exchange(link.report_wanted, true)) continue;
    Notify(client, wanted);
    awaited_.insert(client);
  }
  if (awaited_.empty()) return done();
  collectors_.push_back(std::move(done));
  if (collectors_.size() > 1) return;
  loop_.PostAfter(kReportTime, [this, round = round_] {
    if (round == round_) FinishCollecting();
  });
}

const v1::ClientReport* ClientLinks::ReportOf(ClientId client) const {
  const auto found = links_.find(client);
  return found != links_.end() && found->second.report ? &*found->second.report : nullptr;
}

void ClientLinks::Drop(ClientId client) {
  const auto found = links_.find(client);
  if (found == links_.end()) return;
  EndStream(found->second, absl::OkStatus());
  const auto siblings = by_process_.find(found->second.caller.process);
  siblings->second.erase(client);
  if (siblings->second.empty()) by_process_.erase(siblings);
  links_.erase(found);
}

void ClientLinks::DropEnded(core::ProcessId process) {
  const auto found = by_process_.find(process);
  if (found == by_process_.end()) return;
  // A death or an exec ends all of a process's clients, so the oldest speaks for them.
  if (broker_.CheckCaller({process, *found->second.begin()}).ok()) return;
  const std::set<ClientId> clients = found->second;
  for (const ClientId client : clients) {
    if (!broker_.CheckCaller({process, client}).ok()) Drop(client);
  }
}

ClientLinks::Link& ClientLinks::LinkOf(core::Caller caller) {
  by_process_[caller.process].insert(caller.client);
  return links_.try_emplace(caller.client, Link{.caller = caller}).first->second;
}

void ClientLinks::EndStream(Link& link, const absl::Status& why) {
  if (!link.stream) return;
  std::exchange(link.stream, nullptr)->Finish(why);
  link.report_wanted = false;
  broker_.SetOffer(link.caller, {}).IgnoreError();  // The client may have ended.
  StopAwaiting(link.caller.client);
}

void ClientLinks::StopAwaiting(ClientId client) {
  if (awaited_.erase(client) > 0 && awaited_.empty()) FinishCollecting();
}

void ClientLinks::FinishCollecting() {
  ++round_;
  awaited_.clear();
  for (const auto& done : std::exchange(collectors_, {})) done();
}

}  // namespace mb::server
