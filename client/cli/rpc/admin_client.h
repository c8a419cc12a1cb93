#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "membroker/v1/admin.pb.h"
#include "membroker/v1/shared.pb.h"
#include "proto/convert.h"

namespace mb::cli {

// A gRPC connection to the daemon, for the calls that need no attached client: the Admin service,
// and listing and removing shared buffers. admin.proto and shared.proto document the calls. A call
// returns Unavailable if the daemon has gone, or does not answer for some seconds.
// Threads: one at a time.
class AdminClient {
 public:
  // Receives each batch of ReadEvents. If it returns an error, ReadEvents stops and returns that.
  using EventSink = std::function<absl::Status(const v1::ReadEventsResponse&)>;

  // `socket` is the value of --socket, or empty for the default socket.
  static absl::StatusOr<std::unique_ptr<AdminClient>> Connect(const std::string& socket);

  virtual ~AdminClient() = default;

  // OK if the daemon gives any answer at all, even the error of a socket without the Admin service.
  virtual absl::Status Ping() = 0;

  virtual absl::StatusOr<v1::GetStatusResponse> GetStatus() = 0;
  // Like GetStatus, but the daemon does not wake its clients to ask for their reports.
  virtual absl::StatusOr<v1::GetStatusResponse> PollStatus() = 0;
  virtual absl::StatusOr<v1::ListDomainsResponse> ListDomains() = 0;
  virtual absl::StatusOr<v1::SetDomainResponse> SetDomain(const v1::SetDomainRequest& request) = 0;
  virtual absl::Status RemoveDomain(const v1::RemoveDomainRequest& request) = 0;
  virtual absl::Status FreezeDomain(const v1::FreezeDomainRequest& request) = 0;
  virtual absl::StatusOr<v1::AddListenerResponse> AddListener(
      const v1::AddListenerRequest& request) = 0;
  virtual absl::StatusOr<v1::ListListenersResponse> ListListeners() = 0;
  virtual absl::Status RemoveListener(const v1::RemoveListenerRequest& request) = 0;
  virtual absl::StatusOr<v1::RingBounds> GetRingBounds(const v1::GetRingBoundsRequest& request) = 0;
  virtual absl::StatusOr<v1::ReadEventResponse> ReadEvent(const v1::ReadEventRequest& request) = 0;
  // While a followed ring is quiet, `sink` gets an empty batch a few times a second.
  virtual absl::Status ReadEvents(const v1::ReadEventsRequest& request, const EventSink& sink) = 0;
  virtual absl::StatusOr<v1::ExplainResponse> Explain(const v1::ExplainRequest& request) = 0;
  virtual absl::StatusOr<v1::EvictResponse> Evict(const v1::EvictRequest& request) = 0;
  virtual absl::StatusOr<v1::SuspendResponse> Suspend(const v1::SuspendRequest& request) = 0;
  virtual absl::StatusOr<v1::ResumeResponse> Resume(const v1::ResumeRequest& request) = 0;
  virtual absl::StatusOr<v1::ListSharedResponse> ListShared() = 0;
  virtual absl::Status RemoveShared(const v1::RemoveSharedRequest& request) = 0;
};

// Connects and pings. A command that uses the client library calls this first, so that it reports a
// missing or stopped daemon as quickly as other commands do, and in the same words.
absl::Status CheckDaemon(const std::string& socket);

}  // namespace mb::cli
