// `membroker why` and `membroker evict`. Both take a pid, a domain or a job as their subject.

#include "absl/strings/str_cat.h"
#include "client/cli/admin/past_requests.h"
#include "client/cli/admin/subject.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/output.h"
#include "client/cli/rpc/admin_client.h"
#include "common/base/job_name.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::cli {
namespace {

constexpr const char* kHidden =
    "only an operator sees other users' waits and refusals, but `membroker status` shows who waits "
    "now";

// `note` ends the message of the error. A job's full name passes even after the job has ended.
absl::Status CheckNameIsKnown(AdminClient& admin, const std::string& name,
                              const std::string& note) {
  if (IsNamedAsJob(name)) return absl::OkStatus();
  MB_ASSIGN_OR_RETURN(const v1::ListDomainsResponse list, admin.ListDomains());
  for (const v1::Domain& domain : list.domains()) {
    if (domain.name() == name) return absl::OkStatus();
  }
  return absl::NotFoundError(absl::StrCat("there is no domain or running job ", Quote(name),
                                          ", and no record of one; see `membroker domain list`",
                                          note));
}

// A name that no running job has may be that of one that has ended.
absl::Status ResolveForWhy(AdminClient& admin, v1::Subject& subject) {
  absl::Status status = ResolveShortName(admin, IfAmbiguous::kPreferOwn, subject);
  if (!absl::IsNotFound(status)) return status;
  MB_ASSIGN_OR_RETURN(const std::string job, FindRecordedJob(admin, subject.domain()));
  if (!job.empty()) subject.set_domain(job);
  return absl::OkStatus();
}

// The present wait of the request's subject, or else its past waits and refusal. Empty if the
// daemon and its rings know of none.
absl::StatusOr<std::string> Explain(AdminClient& admin, const v1::ExplainRequest& request) {
  const absl::StatusOr<v1::ExplainResponse> explanation = admin.Explain(request);
  if (absl::IsNotFound(explanation.status())) return DescribePast(admin, request.subject(), "");
  MB_RETURN_IF_ERROR(explanation.status());
  std::string text;
  for (const std::string& line : explanation->lines()) text += Printable(line) + "\n";
  return explanation->waiting() ? text : DescribePast(admin, request.subject(), text);
}

// Only an operator may list the listeners.
bool IsOperator(AdminClient& admin) {
  return !absl::IsPermissionDenied(admin.ListListeners().status());
}

}  // namespace

absl::Status Why(const std::string& socket, const Flag& subject) {
  v1::ExplainRequest request;
  if (subject) {
    MB_ASSIGN_OR_RETURN(*request.mutable_subject(), ReadSubject(*subject));
  }
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  if (request.has_subject()) MB_RETURN_IF_ERROR(ResolveForWhy(*admin, *request.mutable_subject()));
  const v1::Subject& who = request.subject();
  const bool sees_all = IsOperator(*admin);
  MB_ASSIGN_OR_RETURN(const std::string text, Explain(*admin, request));
  if (!text.empty()) {
    const bool of_one_user = who.has_pid() || IsNamedAsJob(who.domain());
    return Print(sees_all || of_one_user ? text : absl::StrCat(text, "Note: ", kHidden, ".\n"));
  }
  MB_ASSIGN_OR_RETURN(std::string note, DescribeReachOfRecords(*admin));
  if (!note.empty()) note.insert(0, "; ");
  if (!sees_all) absl::StrAppend(&note, "; ", kHidden);
  // This check comes after Explain, because a refusal is on record even when its domain no longer
  // exists.
  if (who.has_domain()) MB_RETURN_IF_ERROR(CheckNameIsKnown(*admin, who.domain(), note));
  const std::string whom = who.has_pid()      ? absl::StrCat(" for pid ", who.pid())
                           : who.has_domain() ? " for " + Quote(who.domain())
                           : sees_all         ? " for anyone"
                                              : "";
  return Print(absl::StrCat("the daemon knows of no wait or refusal", sees_all ? "" : " of yours",
                            whom, note, "\n"));
}

absl::Status Evict(const std::string& socket, const std::string& subject) {
  v1::EvictRequest request;
  MB_ASSIGN_OR_RETURN(*request.mutable_subject(), ReadSubject(subject));
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  MB_RETURN_IF_ERROR(ResolveShortName(*admin, IfAmbiguous::kRefuse, *request.mutable_subject()));
  MB_ASSIGN_OR_RETURN(const v1::EvictResponse response, admin->Evict(request));
  std::string text;
  for (const uint32_t pid : response.pids()) absl::StrAppend(&text, "evicted pid ", pid, "\n");
  return Print(text);
}

}  // namespace mb::cli
