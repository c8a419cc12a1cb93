#include "client/memory/client.h"

#include <utility>

#include "client/stream/process_lifetime.h"
#include "common/base/status_macros.h"

namespace mb::memory {
namespace {

using connection::ClientAttachment;

// A peak or a guarantee on a device that the process cannot use would only keep others off it.
bool KeepsRoom(const v1::AttachRequest& request) {
  const v1::Job& job = request.job();
  return request.has_peak() || ((job.has_peak() || job.has_min()) && !job.bind_on_use());
}

absl::Status NameDevices(const Devices& devices, const std::vector<int>& named,
                         v1::AttachRequest& request) {
  std::vector<DeviceIndex> indices;
  for (const int device : named) {
    MB_ASSIGN_OR_RETURN(const DeviceIndex index, devices.Resolve(device));
    indices.push_back(index);
  }
  if (named.empty() && KeepsRoom(request)) {
    MB_ASSIGN_OR_RETURN(indices, devices.Visible());
    // Left empty, the list also suits a domain that is confined to some of the devices.
    if (indices.size() == devices.count()) indices.clear();
  }
  for (const DeviceIndex index : indices) request.add_devices(devices.info(index).uuid());
  return absl::OkStatus();
}

}  // namespace

Client::Client(std::shared_ptr<ClientAttachment> attachment, std::shared_ptr<Devices> devices,
               bool owns_connection)
    : devices_(std::move(devices)),
      attachment_(std::move(attachment)),
      notice_handler_(std::make_shared<NoticeHandler>(attachment_)),
      owns_connection_(owns_connection) {}

absl::StatusOr<std::shared_ptr<Client>> Client::Connect(const std::string& socket,
                                                        v1::AttachRequest request,
                                                        const std::vector<int>& devices) {
  MB_ASSIGN_OR_RETURN(const auto connection, connection::Connection::Open(socket));
  // Only an attachment tells the daemon's devices, so naming them takes a plain one first.
  const bool names_devices = !devices.empty() || KeepsRoom(request);
  v1::AttachRequest plain;
  plain.set_domain(request.domain());
  MB_ASSIGN_OR_RETURN(auto attachment,
                      ClientAttachment::Create(connection, names_devices ? plain : request));
  [[maybe_unused]] static const bool armed = (stream::ExitGuard::Arm(), true);
  auto table = std::make_shared<Devices>(connection, attachment->attach_response());
  if (names_devices) {
    MB_RETURN_IF_ERROR(NameDevices(*table, devices, request));
    MB_ASSIGN_OR_RETURN(attachment, ClientAttachment::Create(connection, std::move(request)));
  }
  return std::make_shared<Client>(std::move(attachment), std::move(table), true);
}

absl::StatusOr<std::shared_ptr<Client>> Client::Attach(v1::AttachRequest request,
                                                       const std::vector<int>& devices) const {
  MB_RETURN_IF_ERROR(NameDevices(*devices_, devices, request));
  MB_ASSIGN_OR_RETURN(auto attachment,
                      ClientAttachment::Create(attachment_->connection(), std::move(request)));
  return std::make_shared<Client>(std::move(attachment), devices_, false);
}

stream::ParkedQueue Client::Parked() const {
  notice_handler_->OfferIdleSoon();
  return idle_memory().parked();
}

void Client::PrepareToPark() const {
  if (!owns_connection_) return;
  connection::Strand::Prepare();
  idle_memory().parked();
}

template <typename Pieces, typename LetGo>
absl::Status Client::Free(DeviceIndex device, const Pieces& pieces, bool finished,
                          LetGo let_go) const {
  // The driver may have shut down already, and the process's death releases everything.
  if (stream::ExitGuard::Exiting()) return absl::OkStatus();
  absl::Status status;
  v1::FreeRequest request;
  request.set_unmapped(finished);
  Bytes bytes;
  for (const auto& piece : pieces) {
    if (const absl::Status gone = let_go(piece); !gone.ok()) {
      Parked().Leak({.bytes = piece.size}, gone.ToString());
      status.Update(gone);
      continue;
    }
    request.add_ids(Raw(piece.id));
    bytes += piece.size;
  }
  if (request.ids().empty()) return status;
  status.Update(idle_memory().CountFree(device, bytes, [&] { return attachment_->Free(request); }));
  return status;
}

absl::Status Client::Release(DeviceIndex device, const std::vector<heap::Segment>& segments,
                             bool finished) const {
  return Free(device, segments, finished, [&](const heap::Segment& segment) -> absl::Status {
    if (segment.base == nullptr) return absl::OkStatus();
    MB_ASSIGN_OR_RETURN(Mapper * mapper, devices_->Open(device));
    return mapper->Unmap(segment.base, segment.size, finished);
  });
}

absl::Status Client::ReleaseChunks(DeviceIndex device, std::span<const Chunk> chunks) const {
  return Free(device, chunks, /*finished=*/true, [&](const Chunk& chunk) -> absl::Status {
    MB_ASSIGN_OR_RETURN(Mapper * mapper, devices_->Open(device));
    return mapper->address_space().Drop(chunk);
  });
}

}  // namespace mb::memory
