#include "client/connection/channel.h"

#include <grpcpp/create_channel_posix.h>
#include <grpcpp/generic/generic_stub.h>
#include <pthread.h>

#include <mutex>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/connection/interrupt.h"
#include "client/connection/rpc_count.h"
#include "common/base/text.h"

namespace mb::connection {
namespace {

std::string MethodOf(const Message& request) {
  const std::string type = request.GetTypeName();
  const absl::string_view method =
      absl::StripSuffix(absl::StripPrefix(type, "membroker.v1."), "Request");
  const char* service = absl::EndsWith(method, "Shared") ? "SharedBuffers" : "Broker";
  return absl::StrCat("/membroker.v1.", service, "/", method);
}

grpc::ByteBuffer Serialise(const Message& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

std::string Flatten(const grpc::ByteBuffer& buffer) {
  grpc::Slice slice;
  if (!buffer.DumpToSingleSlice(&slice).ok()) return "";
  return {slice.begin(), slice.end()};
}

gpr_timespec ToGrpc(Instant instant) {
  if (instant == kNever) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  const Duration left = instant - SystemClock().Now();
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(left.count(), GPR_TIMESPAN));
}

absl::Status ToStatus(const grpc::Status& status) {
  return DaemonError(status.error_code(), status.error_message());
}

// One operation is outstanding at a time, with the stream itself as its tag.
class QueuedStream final : public ReplyStream {
 public:
  QueuedStream(const Message& request, StreamHandlers handlers)
      : buffer_(Serialise(request)), handlers_(std::move(handlers)) {}

  void Start(std::shared_ptr<QueuedStream> self, grpc::GenericStub stub, const std::string& method,
             grpc::CompletionQueue& queue) {
    self_ = std::move(self);
    call_ = stub.PrepareCall(&context_, method, &queue);
    call_->StartCall(this);
  }

  void Resume() override {
    const std::lock_guard lock(mutex_);
    if (std::exchange(paused_, false)) {
      call_->Read(&buffer_, this);
    } else {
      resumed_early_ = true;
    }
  }

  void Cancel() override {
    context_.TryCancel();
    {
      const std::lock_guard lock(mutex_);
      cancelled_ = true;
    }
    Resume();
  }

  void Proceed(bool ok) {
    if (step_ == Step::kFinishing) {
      const std::shared_ptr<QueuedStream> self = std::move(self_);
      const StreamHandlers handlers = std::exchange(handlers_, {});
      handlers.on_end(status_.ok() ? absl::UnavailableError("the daemon ended the stream")
                                   : ToStatus(status_));
    } else if (!ok) {
      step_ = Step::kFinishing;
      call_->Finish(&status_, this);
    } else if (step_ == Step::kStarting) {
      step_ = Step::kWriting;
      call_->WriteLast(buffer_, {}, this);
    } else {
      const bool more = step_ == Step::kWriting || handlers_.on_message(Flatten(buffer_));
      step_ = Step::kReading;
      const std::lock_guard lock(mutex_);
      const bool resumed = std::exchange(resumed_early_, false);
      paused_ = !more && !resumed && !cancelled_;
      if (!paused_) call_->Read(&buffer_, this);
    }
  }

 private:
  enum class Step { kStarting, kWriting, kReading, kFinishing };

  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  grpc::ByteBuffer buffer_;
  grpc::Status status_;
  StreamHandlers handlers_;
  std::shared_ptr<QueuedStream> self_;
  Step step_ = Step::kStarting;

  std::mutex mutex_;
  bool paused_ = false;
  bool resumed_early_ = false;
  bool cancelled_ = false;
};

// The queue and its thread last as long as the process. gRPC's callback API is no substitute: its
// threads nap for 100 ms after each idle second, which would delay a notice.
grpc::CompletionQueue& StreamQueue() {
  static auto* const queue = [] {
    auto* made = new grpc::CompletionQueue;
    std::thread([made] {
      pthread_setname_np(pthread_self(), "mb-streams");
      void* tag = nullptr;
      bool ok = false;
      while (made->Next(&tag, &ok)) static_cast<QueuedStream*>(tag)->Proceed(ok);
    }).detach();
    return made;
  }();
  return *queue;
}

}  // namespace

absl::Status DaemonError(uint32_t code, const std::string& message) {
  // We cancel no call whose status we read, so the daemon did, by shutting down.
  if (code == grpc::StatusCode::CANCELLED) return absl::UnavailableError(Printable(message));
  return {static_cast<absl::StatusCode>(code), Printable(message)};
}

Channel::Channel(UniqueFd socket) {
  // Never undone: gRPC's shutdown joins threads, which can hang a process that is exiting.
  static std::once_flag started;
  std::call_once(started, grpc_init);
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_MINIMAL_STACK, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_DEADLINE_CHECKS, 1);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetMaxReceiveMessageSize(-1);  // A list of all shared buffers may pass the default.
  channel_ = grpc::CreateCustomInsecureChannelFromFd("membrokerd", socket.Release(), arguments);
}

absl::Status Channel::Call(const Message& request, Message& response, Instant deadline) const {
  CountRpc();
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  if (deadline != kNever) context.set_deadline(ToGrpc(deadline));
  grpc::ByteBuffer reply;
  grpc::Status status;
  const std::string method = MethodOf(request);
  const auto call =
      grpc::GenericStub(channel_).PrepareUnaryCall(&context, method, Serialise(request), &queue);
  call->StartCall();
  call->Finish(&reply, &status, &reply);
  void* tag = nullptr;
  bool ok = false;
  while (queue.AsyncNext(&tag, &ok, ToGrpc(NextInterruptCheck())) == queue.TIMEOUT) {
    if (absl::Status interrupted = CheckInterrupt(); !interrupted.ok()) {
      context.TryCancel();
      queue.Next(&tag, &ok);
      return interrupted;
    }
  }
  if (!status.ok()) return ToStatus(status);
  if (response.ParseFromString(Flatten(reply))) return absl::OkStatus();
  return absl::InternalError("the daemon's reply to " + method + " is malformed");
}

std::shared_ptr<ReplyStream> Channel::Open(const Message& request, StreamHandlers handlers) const {
  CountRpc();
  auto stream = std::make_shared<QueuedStream>(request, std::move(handlers));
  stream->Start(stream, grpc::GenericStub(channel_), MethodOf(request), StreamQueue());
  return stream;
}

}  // namespace mb::connection
