#include "client/cli/rpc/admin_client.h"

#include <grpcpp/create_channel_posix.h>

#include <chrono>
#include <tuple>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/cli/rpc/daemon_socket.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "membroker/v1/admin.grpc.pb.h"
#include "membroker/v1/shared.grpc.pb.h"

namespace mb::cli {
namespace {

using std::chrono::milliseconds;

// The daemon answers from memory, so only one that is stopped or stuck takes this long.
constexpr milliseconds kCallTimeout{5'000};
// An eviction also waits out the grace period, and the driver's clean-up after a kill.
constexpr milliseconds kEvictionTimeout{60'000};
constexpr milliseconds kEmptyBatchInterval{200};

std::chrono::system_clock::time_point DeadlineAfter(milliseconds span) {
  return std::chrono::system_clock::now() + span;
}

// One streaming call, stepped through a completion queue so that each step can time out.
class EventStream {
 public:
  enum class StepResult { kCompleted, kStreamEnded, kTimedOut };

  EventStream(v1::Admin::Stub& stub, const v1::ReadEventsRequest& request)
      : reader_(stub.AsyncReadEvents(&context_, request, &queue_, this)) {}
  EventStream(const EventStream&) = delete;
  EventStream& operator=(const EventStream&) = delete;
  ~EventStream() {
    context_.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    bool done = false;
    while (queue_.Next(&tag, &done)) continue;
  }

  // Waits for the one step in flight: the call's start, then each BeginRead().
  StepResult Await(milliseconds span) {
    void* tag = nullptr;
    bool done = false;
    if (queue_.AsyncNext(&tag, &done, DeadlineAfter(span)) != grpc::CompletionQueue::GOT_EVENT) {
      return StepResult::kTimedOut;
    }
    return done ? StepResult::kCompleted : StepResult::kStreamEnded;
  }

  void BeginRead() { reader_->Read(&batch_, this); }
  const v1::ReadEventsResponse& batch() const { return batch_; }

  grpc::Status Finish() {
    reader_->Finish(&status_, this);
    if (Await(kCallTimeout) == StepResult::kTimedOut) return {grpc::DEADLINE_EXCEEDED, ""};
    return status_;
  }

 private:
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  v1::ReadEventsResponse batch_;
  grpc::Status status_;
  std::unique_ptr<grpc::ClientAsyncReader<v1::ReadEventsResponse>> reader_;
};

class GrpcAdminClient final : public AdminClient {
 public:
  GrpcAdminClient(std::string path, const std::shared_ptr<grpc::Channel>& channel)
      : path_(std::move(path)), stubs_(channel, channel) {}

  absl::Status Ping() override {
    const absl::Status answer = Call(&Stub::GetRingBounds, {}).status();
    return absl::IsUnavailable(answer) ? answer : absl::OkStatus();
  }

  absl::StatusOr<v1::GetStatusResponse> GetStatus() override { return Call(&Stub::GetStatus, {}); }
  absl::StatusOr<v1::GetStatusResponse> PollStatus() override {
    v1::GetStatusRequest request;
    request.set_skip_reports(true);
    return Call(&Stub::GetStatus, request);
  }
  absl::StatusOr<v1::ListDomainsResponse> ListDomains() override {
    return Call(&Stub::ListDomains, {});
  }
  absl::StatusOr<v1::SetDomainResponse> SetDomain(const v1::SetDomainRequest& request) override {
    return CallAfterPing(&Stub::SetDomain, request);
  }
  absl::Status RemoveDomain(const v1::RemoveDomainRequest& request) override {
    return CallAfterPing(&Stub::RemoveDomain, request).status();
  }
  absl::Status FreezeDomain(const v1::FreezeDomainRequest& request) override {
    return CallAfterPing(&Stub::FreezeDomain, request).status();
  }
  absl::StatusOr<v1::AddListenerResponse> AddListener(
      const v1::AddListenerRequest& request) override {
    return CallAfterPing(&Stub::AddListener, request);
  }
  absl::StatusOr<v1::ListListenersResponse> ListListeners() override {
    return Call(&Stub::ListListeners, {});
  }
  absl::Status RemoveListener(const v1::RemoveListenerRequest& request) override {
    return CallAfterPing(&Stub::RemoveListener, request).status();
  }
  absl::StatusOr<v1::RingBounds> GetRingBounds(const v1::GetRingBoundsRequest& request) override {
    return Call(&Stub::GetRingBounds, request);
  }
  absl::StatusOr<v1::ReadEventResponse> ReadEvent(const v1::ReadEventRequest& request) override {
    return Call(&Stub::ReadEvent, request);
  }
  absl::StatusOr<v1::ExplainResponse> Explain(const v1::ExplainRequest& request) override {
    return Call(&Stub::Explain, request);
  }
  absl::StatusOr<v1::EvictResponse> Evict(const v1::EvictRequest& request) override {
    return CallAfterPing(&Stub::Evict, request, kEvictionTimeout);
  }
  absl::StatusOr<v1::ListSharedResponse> ListShared() override {
    return Call(&SharedStub::ListShared, {});
  }
  absl::Status RemoveShared(const v1::RemoveSharedRequest& request) override {
    return CallAfterPing(&SharedStub::RemoveShared, request).status();
  }

  absl::Status ReadEvents(const v1::ReadEventsRequest& request, const EventSink& sink) override {
    using StepResult = EventStream::StepResult;
    EventStream stream(std::get<Stub>(stubs_), request);
    StepResult step = stream.Await(kCallTimeout);
    for (bool following = false; step == StepResult::kCompleted; following = request.follow()) {
      stream.BeginRead();
      while ((step = stream.Await(following ? kEmptyBatchInterval : kCallTimeout)) ==
             StepResult::kTimedOut) {
        if (!following) break;
        MB_RETURN_IF_ERROR(sink({}));
      }
      if (step == StepResult::kCompleted) MB_RETURN_IF_ERROR(sink(stream.batch()));
    }
    return step == StepResult::kTimedOut ? NoAnswerError(kCallTimeout)
                                         : Translate(stream.Finish(), kCallTimeout);
  }

 private:
  using Stub = v1::Admin::Stub;
  using SharedStub = v1::SharedBuffers::Stub;
  template <typename Service, typename Request, typename Response>
  using Method = grpc::Status (Service::*)(grpc::ClientContext*, const Request&, Response*);

  template <typename Service, typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Service, Request, Response> method, const Request& request,
                                milliseconds timeout = kCallTimeout) {
    grpc::ClientContext context;
    context.set_deadline(DeadlineAfter(timeout));
    Response response;
    auto& stub = std::get<Service>(stubs_);
    MB_RETURN_IF_ERROR(Translate((stub.*method)(&context, request, &response), timeout));
    return response;
  }

  // For calls that change something. A stopped daemon would find the request in its socket when it
  // resumes, and carry out a change that was reported as failed. So the daemon has to answer a
  // harmless ping first.
  template <typename Service, typename Request, typename Response>
  absl::StatusOr<Response> CallAfterPing(Method<Service, Request, Response> method,
                                         const Request& request,
                                         milliseconds timeout = kCallTimeout) {
    MB_RETURN_IF_ERROR(Ping());
    return Call(method, request, timeout);
  }

  absl::Status NoAnswerError(milliseconds timeout) const {
    return absl::UnavailableError(absl::StrFormat(
        "the daemon at %s gave no answer in %s; see whether membrokerd is stopped or stuck",
        Quote(path_), FormatDuration(timeout)));
  }

  absl::Status Translate(const grpc::Status& status, milliseconds timeout) const {
    switch (status.error_code()) {
      case grpc::DEADLINE_EXCEEDED:
        return NoAnswerError(timeout);
      case grpc::UNAVAILABLE:
      case grpc::CANCELLED:
        return absl::UnavailableError(absl::StrFormat("the daemon at %s has shut down (%s)",
                                                      Quote(path_), status.error_message()));
      case grpc::UNIMPLEMENTED:
        return absl::UnimplementedError(absl::StrFormat(
            "%s does not serve this command; use the main socket of a daemon of version %s",
            Quote(path_), MEMBROKER_VERSION));
      default:
        return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
    }
  }

  std::string path_;
  std::tuple<Stub, SharedStub> stubs_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<AdminClient>> AdminClient::Connect(const std::string& socket) {
  std::string path = ClientSocketPath(socket);
  MB_ASSIGN_OR_RETURN(UniqueFd connection, ConnectToDaemon(path));
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // The status of a busy node passes the default.
  return std::make_unique<GrpcAdminClient>(
      std::move(path),
      grpc::CreateCustomInsecureChannelFromFd("membroker", connection.Release(), arguments));
}

absl::Status CheckDaemon(const std::string& socket) {
  MB_ASSIGN_OR_RETURN(const auto admin, AdminClient::Connect(socket));
  return admin->Ping();
}

}  // namespace mb::cli
