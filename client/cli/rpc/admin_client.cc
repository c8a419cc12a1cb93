#include "client/cli/rpc/admin_client.h"

#include <chrono>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/cli/rpc/blocking_call.h"
#include "client/cli/rpc/daemon_socket.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"

namespace mb::cli {
namespace {

using std::chrono::milliseconds;

// The daemon answers from memory, so only one that is stopped or stuck takes this long.
constexpr milliseconds kCallTimeout{5'000};
// An eviction also waits out the grace period, and the driver's clean-up after a kill.
constexpr milliseconds kEvictionTimeout{60'000};
// A suspension copies up to a whole GPU's memory, perhaps into a host that has to free pages first.
constexpr milliseconds kSuspensionTimeout{600'000};
constexpr milliseconds kEmptyBatchInterval{200};

constexpr const char* kAdmin = "Admin";
constexpr const char* kSharedBuffers = "SharedBuffers";

using Message = google::protobuf::MessageLite;

class GrpcAdminClient final : public AdminClient {
 public:
  GrpcAdminClient(std::string path, UniqueFd socket)
      : path_(std::move(path)), session_(std::move(socket)) {}

  absl::Status Ping() override {
    const absl::Status answer = Call<v1::RingBounds>(kAdmin, v1::GetRingBoundsRequest()).status();
    return absl::IsUnavailable(answer) ? answer : absl::OkStatus();
  }

  absl::StatusOr<v1::GetStatusResponse> GetStatus() override {
    return Call<v1::GetStatusResponse>(kAdmin, v1::GetStatusRequest());
  }
  absl::StatusOr<v1::GetStatusResponse> PollStatus() override {
    v1::GetStatusRequest request;
    request.set_skip_reports(true);
    return Call<v1::GetStatusResponse>(kAdmin, request);
  }
  absl::StatusOr<v1::ListDomainsResponse> ListDomains() override {
    return Call<v1::ListDomainsResponse>(kAdmin, v1::ListDomainsRequest());
  }
  absl::StatusOr<v1::SetDomainResponse> SetDomain(const v1::SetDomainRequest& request) override {
    return CallAfterPing<v1::SetDomainResponse>(kAdmin, request);
  }
  absl::Status RemoveDomain(const v1::RemoveDomainRequest& request) override {
    return CallAfterPing<v1::RemoveDomainResponse>(kAdmin, request).status();
  }
  absl::Status FreezeDomain(const v1::FreezeDomainRequest& request) override {
    return CallAfterPing<v1::FreezeDomainResponse>(kAdmin, request).status();
  }
  absl::StatusOr<v1::AddListenerResponse> AddListener(
      const v1::AddListenerRequest& request) override {
    return CallAfterPing<v1::AddListenerResponse>(kAdmin, request);
  }
  absl::StatusOr<v1::ListListenersResponse> ListListeners() override {
    return Call<v1::ListListenersResponse>(kAdmin, v1::ListListenersRequest());
  }
  absl::Status RemoveListener(const v1::RemoveListenerRequest& request) override {
    return CallAfterPing<v1::RemoveListenerResponse>(kAdmin, request).status();
  }
  absl::StatusOr<v1::RingBounds> GetRingBounds(const v1::GetRingBoundsRequest& request) override {
    return Call<v1::RingBounds>(kAdmin, request);
  }
  absl::StatusOr<v1::ReadEventResponse> ReadEvent(const v1::ReadEventRequest& request) override {
    return Call<v1::ReadEventResponse>(kAdmin, request);
  }
  absl::StatusOr<v1::ExplainResponse> Explain(const v1::ExplainRequest& request) override {
    return Call<v1::ExplainResponse>(kAdmin, request);
  }
  absl::StatusOr<v1::EvictResponse> Evict(const v1::EvictRequest& request) override {
    return CallAfterPing<v1::EvictResponse>(kAdmin, request, kEvictionTimeout);
  }
  absl::StatusOr<v1::SuspendResponse> Suspend(const v1::SuspendRequest& request) override {
    return CallAfterPing<v1::SuspendResponse>(kAdmin, request, kSuspensionTimeout);
  }
  absl::StatusOr<v1::ResumeResponse> Resume(const v1::ResumeRequest& request) override {
    return CallAfterPing<v1::ResumeResponse>(kAdmin, request);
  }
  absl::StatusOr<v1::ListSharedResponse> ListShared() override {
    return Call<v1::ListSharedResponse>(kSharedBuffers, v1::ListSharedRequest());
  }
  absl::Status RemoveShared(const v1::RemoveSharedRequest& request) override {
    return CallAfterPing<v1::RemoveSharedResponse>(kSharedBuffers, request).status();
  }

  absl::Status ReadEvents(const v1::ReadEventsRequest& request, const EventSink& sink) override {
    BlockingCall call(session_, grpc::MethodPath(kAdmin, request.GetTypeName()),
                      request.SerializeAsString());
    for (bool following = false;; following = request.follow()) {
      const auto next = call.Next(following ? kEmptyBatchInterval : kCallTimeout);
      const bool quiet = following && absl::IsDeadlineExceeded(next.status());
      if (!quiet && (!next.ok() || !*next)) return Translate(next.status(), kCallTimeout);
      v1::ReadEventsResponse batch;
      if (!quiet && !batch.ParseFromString(**next)) return MalformedReply();
      MB_RETURN_IF_ERROR(sink(batch));
    }
  }

 private:
  template <typename Response>
  absl::StatusOr<Response> Call(const char* service, const Message& request,
                                milliseconds timeout = kCallTimeout) {
    BlockingCall call(session_, grpc::MethodPath(service, request.GetTypeName()),
                      request.SerializeAsString());
    const auto reply = call.Next(timeout);
    MB_RETURN_IF_ERROR(Translate(reply.status(), timeout));
    Response response;
    if (!*reply || !response.ParseFromString(**reply)) return MalformedReply();
    MB_RETURN_IF_ERROR(Translate(call.Next(timeout).status(), timeout));
    return response;
  }

  // For calls that change something. A stopped daemon would find the request in its socket when it
  // resumes, and carry out a change that was reported as failed. So the daemon has to answer a
  // harmless ping first.
  template <typename Response>
  absl::StatusOr<Response> CallAfterPing(const char* service, const Message& request,
                                         milliseconds timeout = kCallTimeout) {
    MB_RETURN_IF_ERROR(Ping());
    return Call<Response>(service, request, timeout);
  }

  absl::Status MalformedReply() const {
    return absl::InternalError("the reply of the daemon at " + Quote(path_) + " is malformed");
  }

  absl::Status NoAnswerError(milliseconds timeout) const {
    return absl::UnavailableError(absl::StrFormat(
        "the daemon at %s gave no answer in %s; see whether membrokerd is stopped or stuck",
        Quote(path_), FormatDuration(timeout)));
  }

  absl::Status Translate(const absl::Status& status, milliseconds timeout) const {
    switch (status.code()) {
      case absl::StatusCode::kDeadlineExceeded:
        return NoAnswerError(timeout);
      case absl::StatusCode::kUnavailable:
      case absl::StatusCode::kCancelled:
        return absl::UnavailableError(
            absl::StrFormat("the daemon at %s has shut down (%s)", Quote(path_), status.message()));
      case absl::StatusCode::kUnimplemented:
        return absl::UnimplementedError(absl::StrFormat(
            "%s does not serve this command; use the main socket of a daemon of version %s",
            Quote(path_), MEMBROKER_VERSION));
      default:
        return status;
    }
  }

  std::string path_;
  grpc::Session session_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<AdminClient>> AdminClient::Connect(const std::string& socket) {
  std::string path = ClientSocketPath(socket);
  MB_ASSIGN_OR_RETURN(UniqueFd connection, ConnectToDaemon(path));
  return std::make_unique<GrpcAdminClient>(std::move(path), std::move(connection));
}

absl::Status CheckDaemon(const std::string& socket) {
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  return admin->Ping();
}

}  // namespace mb::cli
