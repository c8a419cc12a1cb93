#include "tests/integration/raw_client.h"

#include <memory>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/text_format.h"

namespace mb::test {
namespace {

namespace pb = google::protobuf;

const pb::MethodDescriptor& FindMethod(const std::string& name) {
  for (const auto* sample : {v1::AttachRequest::descriptor(), v1::GetStatusRequest::descriptor()}) {
    if (const auto* method = sample->file()->service(0)->FindMethodByName(name)) return *method;
  }
  throw std::logic_error("there is no method " + name);
}

}  // namespace

RawClient::RawClient(const TestDaemon& daemon, std::optional<uid_t> uid)
    : process_(daemon.Spawn({TestProgram("raw_client"), daemon.socket()}, {.uid = uid})) {}

RawClient::RawClient(const TestDaemon& daemon, const std::string& domain, std::optional<uid_t> uid)
    : RawClient(daemon, uid) {
  Attach("domain: '" + domain + "'");
}

RawClient::RawClient(const std::string& socket) : process_({TestProgram("raw_client"), socket}) {}

RawClient::Call RawClient::Start(const std::string& method, const std::string& request) {
  const pb::MethodDescriptor& found = FindMethod(method);
  const std::unique_ptr<pb::Message> message(
      pb::MessageFactory::generated_factory()->GetPrototype(found.input_type())->New());
  if (const auto* field = found.input_type()->FindFieldByName("client_id")) {
    message->GetReflection()->SetUInt64(message.get(), field, id_);
  }
  if (method == "Allocate" && TestBacking() == Backing::kVmm) {
    static_cast<v1::AllocateRequest&>(*message).set_backing(v1::BACKING_VMM);
  }
  if (!pb::TextFormat::MergeFromString(request, message.get())) {
    throw std::logic_error("bad request: " + request);
  }
  return StartBytes(absl::StrCat("/", found.service()->full_name(), "/", method),
                    message->SerializeAsString());
}

RawClient::Call RawClient::StartBytes(const std::string& path, const std::string& request) {
  Do("start", ++last_call_, path + " " + absl::BytesToHexString(request));
  return Call{last_call_};
}

absl::StatusOr<std::string> RawClient::NextBytes(Call call) {
  const std::vector<std::string> words =
      absl::StrSplit(Do("next", static_cast<uint64_t>(call)), absl::MaxSplits(' ', 2));
  if (words.at(0) == "message") return absl::HexStringToBytes(words.at(1));
  const absl::Status end(static_cast<absl::StatusCode>(std::stoi(words.at(1))), words.at(2));
  return end.ok() ? absl::OutOfRangeError("the stream has ended") : end;
}

v1::AttachResponse RawClient::Attach(const std::string& request) {
  auto response = Get<v1::AttachResponse>("Attach", request);
  id_ = response.client_id();
  return response;
}

RawClient::Call RawClient::StartAllocate(Bytes size, const std::string& more) {
  return Start("Allocate", absl::StrCat("size_bytes: ", size.count(), " ", more));
}

v1::AllocateResponse RawClient::Allocate(Bytes size, const std::string& more) {
  return Next<v1::AllocateResponse>(StartAllocate(size, more)).value();
}

uint64_t RawClient::Hold(Bytes size, const std::string& more) {
  const v1::AllocateResponse response = Allocate(size, more);
  if (!response.has_grant()) throw std::runtime_error(response.refusal().message());
  return response.grant().segments(0).id();
}

uint64_t RawClient::HoldMapped(Bytes size, char letter) {
  const uint64_t segment = Hold(size);
  if (const std::string outcome = Do("map", segment); outcome != "ok") {
    throw std::runtime_error("the segment is " + outcome);
  }
  if (letter != 0) Do("fill", segment, std::string(1, letter));
  return segment;
}

absl::Status RawClient::Free(uint64_t id, const std::string& more) {
  return Try("Free", absl::StrCat("ids: ", id, " ", more));
}

v1::DeviceStatus RawClient::Device(int index) {
  return Get<v1::GetStatusResponse>("GetStatus").devices().at(index);
}

v1::DomainStatus RawClient::Domain(const std::string& name) {
  const v1::DeviceStatus device = Device();
  for (const v1::DomainStatus& domain : device.domains()) {
    if (domain.name() == name) return domain;
  }
  throw std::runtime_error("status lists no domain " + name);
}

std::vector<v1::Event> RawClient::Events(const std::string& ring) {
  std::vector<v1::Event> events;
  const Call call = Start("ReadEvents", "ring: RING_KIND_" + ring);
  while (true) {
    const auto batch = Next<v1::ReadEventsResponse>(call);
    if (absl::IsOutOfRange(batch.status())) return events;
    events.insert(events.end(), batch.value().events().begin(), batch->events().end());
  }
}

std::string RawClient::Do(const std::string& command, uint64_t number, const std::string& more) {
  process_.WriteLine(absl::StrCat(command, " ", number, " ", more));
  if (std::optional<std::string> answer = process_.ReadLine()) return *std::move(answer);
  throw std::runtime_error("raw_client did not answer '" + command + "':\n" + process_.err());
}

}  // namespace mb::test
