#include "daemon/state/record_codec.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/util/delimited_message_util.h>

#include <memory>
#include <optional>
#include <vector>

#include "daemon/state/journal.pb.h"

namespace mb::state {
namespace {

namespace stored = membroker::journal;
using google::protobuf::RepeatedPtrField;

template <typename Value, typename List>
void CopyList(const std::vector<Value>& values, List* list) {
  list->Add(values.begin(), values.end());
}

template <typename List>
std::vector<typename List::value_type> ToVector(const List& list) {
  return {list.begin(), list.end()};
}

// Each Encode below is followed by the Decode that undoes it.

void Encode(const SizeSpec& size, stored::Size& out) {
  out.set_millionths(size.millionths());
  if (!size.is_share()) out.set_bytes(size.Resolve(Bytes()).count());
}

SizeSpec Decode(const stored::Size& in) {
  return in.millionths() != 0 ? SizeSpec::Share(in.millionths()) : SizeSpec(Bytes(in.bytes()));
}

void Encode(const std::vector<core::DeclaredPeak>& peaks, RepeatedPtrField<stored::Peak>& out) {
  for (const core::DeclaredPeak& peak : peaks) {
    stored::Peak& added = *out.Add();
    added.set_device(peak.device);
    added.set_bytes(peak.size.count());
  }
}

std::vector<core::DeclaredPeak> Decode(const RepeatedPtrField<stored::Peak>& in) {
  std::vector<core::DeclaredPeak> peaks;
  for (const stored::Peak& peak : in) peaks.push_back({peak.device(), Bytes(peak.bytes())});
  return peaks;
}

void Encode(const std::vector<core::SpilledRecord>& records,
            RepeatedPtrField<stored::Spilled>& out) {
  for (const core::SpilledRecord& record : records) {
    stored::Spilled& added = *out.Add();
    added.set_device(record.device);
    added.set_bytes(record.bytes.count());
    added.set_host_bytes(record.host.count());
    added.set_lent_bytes(record.lent.count());
  }
}

std::vector<core::SpilledRecord> Decode(const RepeatedPtrField<stored::Spilled>& in) {
  std::vector<core::SpilledRecord> records;
  for (const stored::Spilled& entry : in) {
    records.push_back({entry.device(), Bytes(entry.bytes()), Bytes(entry.host_bytes()),
                       Bytes(entry.lent_bytes())});
  }
  return records;
}

void Encode(const core::DomainSettings& settings, stored::DomainSettings& out) {
  Encode(settings.min, *out.mutable_min());
  Encode(settings.max, *out.mutable_max());
  out.set_priority(settings.priority);
  out.set_kind(Raw(settings.kind));
  CopyList(settings.devices, out.mutable_devices());
  CopyList(settings.users, out.mutable_users());
  CopyList(settings.groups, out.mutable_groups());
  out.set_pool(Raw(settings.pool));
  Encode(settings.max_cached_bytes, *out.mutable_max_cached_bytes());
  out.set_max_cached_buffers(settings.max_cached_buffers);
  out.set_max_size_buckets(settings.max_size_buckets);
  Encode(settings.reclaim_at, *out.mutable_reclaim_at());
  CopyList(settings.absent_devices, out.mutable_absent_devices());
  out.set_restricted(settings.restricted);
  Encode(settings.allotment, *out.mutable_allotment());
  out.set_as_default(settings.as_default);
}

core::DomainSettings Decode(const stored::DomainSettings& in) {
  return {.min = Decode(in.min()),
          .max = Decode(in.max()),
          .priority = in.priority(),
          .kind = DomainKind{in.kind()},
          .devices = ToVector(in.devices()),
          .users = ToVector(in.users()),
          .groups = ToVector(in.groups()),
          .pool = core::PoolPolicy{in.pool()},
          .max_cached_bytes = Decode(in.max_cached_bytes()),
          .max_cached_buffers = in.max_cached_buffers(),
          .max_size_buckets = in.max_size_buckets(),
          .reclaim_at = Decode(in.reclaim_at()),
          .absent_devices = ToVector(in.absent_devices()),
          .restricted = in.restricted(),
          .allotment = Decode(in.allotment()),
          .as_default = in.as_default()};
}

void Encode(const core::Peer& peer, stored::Peer& out) {
  out.set_process(Raw(peer.process));
  out.set_pid(peer.pid);
  out.set_uid(peer.uid);
  out.set_user(peer.user);
  CopyList(peer.groups, out.mutable_groups());
  out.set_command(peer.command);
  out.set_admin(peer.admin);
  out.set_bound(peer.listener_domain);
  out.set_started(peer.started);
}

core::Peer Decode(const stored::Peer& in) {
  return {.process = core::ProcessId{in.process()},
          .pid = in.pid(),
          .uid = in.uid(),
          .user = in.user(),
          .groups = ToVector(in.groups()),
          .command = in.command(),
          .admin = in.admin(),
          .listener_domain = in.bound(),
          .started = in.started()};
}

void Encode(const core::Sealed& sealed, stored::Sealed& out) {
  out.set_id(Raw(sealed.id));
  out.set_device(sealed.device);
  out.set_size(sealed.size.count());
  out.set_charged(sealed.charged.count());
  for (const Tensor& tensor : sealed.metadata.tensors) {
    stored::Tensor& added = *out.add_tensors();
    added.set_name(tensor.name);
    added.set_dtype(tensor.dtype);
    added.set_offset(tensor.offset.count());
    CopyList(tensor.shape, added.mutable_shape());
    CopyList(tensor.strides, added.mutable_strides());
  }
  out.set_user_data(sealed.metadata.user_data);
  out.set_kept(sealed.kept);
  out.set_is_public(sealed.is_public);
  out.set_evictable(sealed.evictable);
}

core::Sealed Decode(const stored::Sealed& in) {
  core::Sealed sealed{.id = ChargeId{in.id()},
                      .device = in.device(),
                      .size = Bytes(in.size()),
                      .charged = Bytes(in.charged()),
                      .metadata = {.user_data = in.user_data()},
                      .kept = in.kept(),
                      .is_public = in.is_public(),
                      .evictable = in.evictable()};
  for (const stored::Tensor& tensor : in.tensors()) {
    sealed.metadata.tensors.push_back({tensor.name(), tensor.dtype(), Bytes(tensor.offset()),
                                       ToVector(tensor.shape()), ToVector(tensor.strides())});
  }
  return sealed;
}

void Encode(const core::DevicesRecord& record, stored::Record& to) {
  CopyList(record.uuids, to.mutable_devices()->mutable_uuids());
}

core::DevicesRecord Decode(const stored::Devices& in) { return {ToVector(in.uuids())}; }

void Encode(const core::CountersRecord& record, stored::Record& to) {
  stored::Counters& out = *to.mutable_counters();
  out.set_id_limit(record.id_limit);
  out.set_jobs_made(record.jobs_made);
}

core::CountersRecord Decode(const stored::Counters& in) { return {in.id_limit(), in.jobs_made()}; }

void Encode(const core::DomainRecord& record, stored::Record& to) {
  stored::Domain& out = *to.mutable_domain();
  out.set_name(record.name);
  out.set_id(Raw(record.id));
  out.set_generation(record.generation);
  out.set_job(record.job);
  out.set_owner(record.owner);
  out.set_inherits_priority(record.inherits_priority);
  out.set_frozen(record.frozen);
  Encode(record.settings, *out.mutable_settings());
  CopyList(record.bound, out.mutable_bound());
  Encode(record.peaks, *out.mutable_peaks());
  Encode(record.peak_to_bind, *out.mutable_peak_to_bind());
  out.set_no_spill(record.no_spill);
  out.set_suspended(record.suspended);
}

core::DomainRecord Decode(const stored::Domain& in) {
  return {.name = in.name(),
          .id = DomainId{in.id()},
          .generation = in.generation(),
          .job = in.job(),
          .owner = in.owner(),
          .inherits_priority = in.inherits_priority(),
          .frozen = in.frozen(),
          .settings = Decode(in.settings()),
          .bound = ToVector(in.bound()),
          .peaks = Decode(in.peaks()),
          .peak_to_bind = Decode(in.peak_to_bind()),
          .no_spill = in.no_spill(),
          .suspended = in.suspended()};
}

void Encode(const core::DomainEnd& record, stored::Record& to) {
  stored::DomainEnd& out = *to.mutable_domain_end();
  out.set_name(record.name);
  out.set_generation(record.generation);
}

core::DomainEnd Decode(const stored::DomainEnd& in) { return {in.name(), in.generation()}; }

void Encode(const core::ProcessRecord& record, stored::Record& to) {
  stored::Process& out = *to.mutable_process();
  Encode(record.peer, *out.mutable_peer());
  out.set_image(record.image);
  CopyList(record.devices, out.mutable_devices());
}

core::ProcessRecord Decode(const stored::Process& in) {
  return {Decode(in.peer()), in.image(), ToVector(in.devices())};
}

void Encode(const core::ClientRecord& record, stored::Record& to) {
  stored::Client& out = *to.mutable_client();
  out.set_id(Raw(record.id));
  out.set_process(Raw(record.process));
  out.set_domain(record.domain);
  out.set_attach_request(Raw(record.attach_request));
  out.set_ended(record.ended);
  CopyList(record.present, out.mutable_present());
  Encode(record.peaks, *out.mutable_peaks());
  if (record.earlier_peer) Encode(*record.earlier_peer, *out.mutable_earlier_peer());
  Encode(record.spilled, *out.mutable_spilled());
  out.set_suspended(record.suspended);
  out.set_made_job(record.made_job);
}

core::ClientRecord Decode(const stored::Client& in) {
  return {.id = ClientId{in.id()},
          .process = core::ProcessId{in.process()},
          .domain = in.domain(),
          .attach_request = RequestId{in.attach_request()},
          .ended = in.ended(),
          .present = ToVector(in.present()),
          .peaks = Decode(in.peaks()),
          .earlier_peer = in.has_earlier_peer()
                              ? std::make_shared<const core::Peer>(Decode(in.earlier_peer()))
                              : nullptr,
          .spilled = Decode(in.spilled()),
          .suspended = in.suspended(),
          .made_job = in.made_job()};
}

void Encode(const core::ChargeRecord& record, stored::Record& to) {
  stored::Charge& out = *to.mutable_charge();
  out.set_client(Raw(record.client));
  out.set_id(Raw(record.id));
  out.set_kind(Raw(record.kind));
  out.set_device(record.device);
  out.set_size(record.size.count());
  out.set_requested(record.requested.count());
  out.set_slack(record.slack.count());
  out.set_backing(Raw(record.backing));
  out.set_secondhand(record.secondhand);
  out.set_request(Raw(record.request));
  out.set_place(record.place);
  out.set_count(record.count);
}

core::ChargeRecord Decode(const stored::Charge& in) {
  return {.client = ClientId{in.client()},
          .id = ChargeId{in.id()},
          .kind = core::ChargeKind{in.kind()},
          .device = in.device(),
          .size = Bytes(in.size()),
          .requested = Bytes(in.requested()),
          .slack = Bytes(in.slack()),
          .backing = Backing{in.backing()},
          .secondhand = in.secondhand(),
          .request = RequestId{in.request()},
          .place = in.place(),
          .count = in.count()};
}

void Encode(const core::HoldRecord& record, stored::Record& to) {
  stored::Hold& out = *to.mutable_hold();
  out.set_client(Raw(record.client));
  out.set_id(Raw(record.id));
  out.set_device(record.device);
}

core::HoldRecord Decode(const stored::Hold& in) {
  return {ClientId{in.client()}, ReuseHoldId{in.id()}, in.device()};
}

void Encode(const core::ReceiptRecord& record, stored::Record& to) {
  stored::Receipt& out = *to.mutable_receipt();
  out.set_client(Raw(record.client));
  out.set_request(Raw(record.request));
  out.set_kind(Raw(record.receipt.kind));
  out.set_subject(record.receipt.subject);
  out.set_size(record.receipt.size.count());
  out.set_arrival_ns(Duration(record.receipt.arrival.time_since_epoch()).count());
}

core::ReceiptRecord Decode(const stored::Receipt& in) {
  return {ClientId{in.client()},
          RequestId{in.request()},
          {core::Receipt::Kind{in.kind()}, in.subject(), Bytes(in.size()),
           Instant(Duration(in.arrival_ns()))}};
}

void Encode(const core::BufferRecord& record, stored::Record& to) {
  stored::Buffer& out = *to.mutable_buffer();
  out.set_key(Raw(record.key));
  out.set_name(record.name);
  out.set_named(record.named);
  out.set_owner(record.owner);
  out.set_owner_name(record.owner_name);
  out.set_owner_bound(record.owner_listener);
  out.set_domain(record.domain);
  out.set_idle_place(record.idle_place);
}

core::BufferRecord Decode(const stored::Buffer& in) {
  return {.key = SharedUseId{in.key()},
          .name = in.name(),
          .named = in.named(),
          .owner = in.owner(),
          .owner_name = in.owner_name(),
          .owner_listener = in.owner_bound(),
          .domain = in.domain(),
          .idle_place = in.idle_place()};
}

void Encode(const core::SealRecord& record, stored::Record& to) {
  stored::Seal& out = *to.mutable_seal();
  out.set_key(Raw(record.key));
  if (record.sealed) Encode(*record.sealed, *out.mutable_sealed());
  out.set_by_descriptor(record.by_descriptor);
}

core::SealRecord Decode(const stored::Seal& in) {
  return {SharedUseId{in.key()},
          in.has_sealed() ? std::make_shared<const core::Sealed>(Decode(in.sealed())) : nullptr,
          in.by_descriptor()};
}

void Encode(const core::UseRecord& record, stored::Record& to) {
  stored::Use& out = *to.mutable_use();
  out.set_client(Raw(record.client));
  out.set_id(Raw(record.id));
  out.set_buffer(Raw(record.buffer));
  out.set_request(Raw(record.request));
}

core::UseRecord Decode(const stored::Use& in) {
  return {ClientId{in.client()}, SharedUseId{in.id()}, SharedUseId{in.buffer()},
          RequestId{in.request()}};
}

void Encode(const core::EndRecord& record, stored::Record& to) {
  stored::End& out = *to.mutable_end();
  out.set_of(Raw(record.of));
  out.set_id(record.id);
  out.set_client(Raw(record.client));
}

core::EndRecord Decode(const stored::End& in) {
  return {core::EndRecord::Of{in.of()}, in.id(), ClientId{in.client()}};
}

// Nothing for a kind of record that this version does not know.
std::optional<core::Record> Decode(const stored::Record& in) {
  switch (in.kind_case()) {
    case stored::Record::kDevices:
      return Decode(in.devices());
    case stored::Record::kCounters:
      return Decode(in.counters());
    case stored::Record::kDomain:
      return Decode(in.domain());
    case stored::Record::kDomainEnd:
      return Decode(in.domain_end());
    case stored::Record::kProcess:
      return Decode(in.process());
    case stored::Record::kClient:
      return Decode(in.client());
    case stored::Record::kCharge:
      return Decode(in.charge());
    case stored::Record::kHold:
      return Decode(in.hold());
    case stored::Record::kReceipt:
      return Decode(in.receipt());
    case stored::Record::kBuffer:
      return Decode(in.buffer());
    case stored::Record::kSeal:
      return Decode(in.seal());
    case stored::Record::kUse:
      return Decode(in.use());
    case stored::Record::kEnd:
      return Decode(in.end());
    case stored::Record::KIND_NOT_SET:
      break;
  }
  return std::nullopt;
}

}  // namespace

void EncodeRecord(const core::Record& record, std::string& out) {
  using google::protobuf::io::CodedOutputStream;
  stored::Record message;
  std::visit([&](const auto& fields) { Encode(fields, message); }, record);
  const size_t size = message.ByteSizeLong();
  const size_t start = out.size();
  out.resize(start + CodedOutputStream::VarintSize64(size) + size);
  auto* place = reinterpret_cast<uint8_t*>(out.data() + start);
  message.SerializeWithCachedSizesToArray(CodedOutputStream::WriteVarint64ToArray(size, place));
}

bool DecodeRecords(std::string_view bytes, core::JournalState& saved) {
  google::protobuf::io::ArrayInputStream input(bytes.data(), static_cast<int>(bytes.size()));
  while (true) {
    stored::Record message;
    bool at_end = false;
    if (!google::protobuf::util::ParseDelimitedFromZeroCopyStream(&message, &input, &at_end)) {
      return at_end;
    }
    if (const std::optional<core::Record> record = Decode(message)) saved.Apply(*record);
  }
}

}  // namespace mb::state
