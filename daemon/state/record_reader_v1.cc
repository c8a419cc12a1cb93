#include "daemon/state/record_reader_v1.h"

#include <limits>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

#include "absl/strings/strip.h"

namespace mb::state {
namespace {

// The types of record, in the order of their stored numbers.
using RecordV1 =
    std::variant<core::DevicesRecord, core::CountersRecord, core::DomainRecord, core::DomainEnd,
                 core::ProcessRecord, core::ClientRecord, core::ChargeRecord, core::HoldRecord,
                 core::ReceiptRecord, core::BufferRecord, core::SealRecord, core::UseRecord,
                 core::EndRecord>;

// The fields of each structure, in their stored order.
template <typename T>
auto Fields(T& r) {
  if constexpr (std::is_same_v<T, core::DevicesRecord>) {
    return std::tie(r.uuids);
  } else if constexpr (std::is_same_v<T, core::CountersRecord>) {
    return std::tie(r.id_limit, r.jobs_made);
  } else if constexpr (std::is_same_v<T, core::DeclaredPeak>) {
    return std::tie(r.device, r.size);
  } else if constexpr (std::is_same_v<T, core::DomainSettings>) {
    return std::tie(r.min, r.max, r.priority, r.kind, r.devices, r.users, r.groups, r.pool,
                    r.max_cached_bytes, r.max_cached_buffers, r.max_size_buckets, r.reclaim_at);
  } else if constexpr (std::is_same_v<T, core::DomainRecord>) {
    return std::tie(r.name, r.id, r.generation, r.job, r.owner, r.inherits_priority, r.frozen,
                    r.settings, r.bound, r.peaks, r.peak_to_bind);
  } else if constexpr (std::is_same_v<T, core::DomainEnd>) {
    return std::tie(r.name, r.generation);
  } else if constexpr (std::is_same_v<T, core::Peer>) {
    return std::tie(r.process, r.pid, r.started, r.uid, r.user, r.groups, r.command, r.admin,
                    r.listener_domain);
  } else if constexpr (std::is_same_v<T, core::ProcessRecord>) {
    return std::tie(r.peer, r.image, r.devices);
  } else if constexpr (std::is_same_v<T, core::ClientRecord>) {
    return std::tie(r.id, r.process, r.domain, r.attach_request, r.ended, r.present, r.peaks,
                    r.earlier_peer);
  } else if constexpr (std::is_same_v<T, core::ChargeRecord>) {
    return std::tie(r.client, r.id, r.kind, r.device, r.size, r.requested, r.slack, r.backing,
                    r.secondhand, r.request, r.place, r.count);
  } else if constexpr (std::is_same_v<T, core::HoldRecord>) {
    return std::tie(r.client, r.id, r.device);
  } else if constexpr (std::is_same_v<T, core::ReceiptRecord>) {
    return std::tie(r.client, r.request, r.receipt.kind, r.receipt.subject, r.receipt.size,
                    r.receipt.arrival);
  } else if constexpr (std::is_same_v<T, core::BufferRecord>) {
    return std::tie(r.key, r.name, r.named, r.owner, r.owner_name, r.owner_listener, r.domain,
                    r.idle_place);
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return std::tie(r.name, r.dtype, r.offset, r.shape, r.strides);
  } else if constexpr (std::is_same_v<T, core::Sealed>) {
    return std::tie(r.id, r.device, r.size, r.charged, r.metadata.tensors, r.metadata.user_data,
                    r.kept);
  } else if constexpr (std::is_same_v<T, core::SealRecord>) {
    return std::tie(r.key, r.sealed, r.by_descriptor);
  } else if constexpr (std::is_same_v<T, core::UseRecord>) {
    return std::tie(r.client, r.id, r.buffer, r.request);
  } else {
    static_assert(std::is_same_v<T, core::EndRecord>);
    return std::tie(r.of, r.id, r.client);
  }
}

template <typename T>
concept Numeric = std::is_integral_v<T> || std::is_enum_v<T>;

// After a fault it reads zeros, so that only the end needs a check.
class RecordReader {
 public:
  explicit RecordReader(std::string_view bytes) : rest_(bytes) {}

  bool ok() const { return ok_; }
  bool done() const { return rest_.empty(); }

  template <size_t kIndex = 0>
  core::Record Next(uint64_t index) {
    if constexpr (kIndex == std::variant_size_v<RecordV1>) {
      Fail();
      return {};
    } else {
      if (index != kIndex) return Next<kIndex + 1>(index);
      return Take<std::variant_alternative_t<kIndex, RecordV1>>();
    }
  }

  template <typename T>
  T Take() {
    T value{};
    Get(value);
    return value;
  }

 private:
  void Fail() {
    ok_ = false;
    rest_ = {};
  }

  uint64_t Number(uint64_t most) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(rest_.front());
      rest_.remove_prefix(1);
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte >= 0x80) continue;
      if (value <= most) return value;
      break;
    }
    Fail();
    return 0;
  }

  template <typename T>
  void Get(T& value) {
    if constexpr (std::is_same_v<T, int32_t>) {
      value = static_cast<int32_t>(Take<uint32_t>());
    } else if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(Take<std::underlying_type_t<T>>());
    } else if constexpr (Numeric<T>) {
      value = static_cast<T>(Number(std::numeric_limits<T>::max()));
    } else {
      std::apply([this](auto&... field) { (this->Get(field), ...); }, Fields(value));
    }
  }
  void Get(Bytes& size) { size = Bytes(Take<uint64_t>()); }
  void Get(Instant& time) { time = Instant(Duration(Take<int64_t>())); }
  void Get(SizeSpec& size) {
    const auto share = Take<uint32_t>();
    size = share != 0 ? SizeSpec::Share(share) : SizeSpec(Take<Bytes>());
  }
  void Get(std::string& text) {
    const auto size = Take<uint64_t>();
    if (size > rest_.size()) return Fail();
    text = rest_.substr(0, size);
    rest_.remove_prefix(size);
  }
  // Each item takes at least a byte, so a false length makes it fail rather than allocate.
  template <typename T>
  void Get(std::vector<T>& list) {
    for (auto count = Take<uint64_t>(); count > 0 && ok_; --count) list.push_back(Take<T>());
  }
  template <typename T>
  void Get(std::shared_ptr<const T>& maybe) {
    if (Take<bool>()) maybe = std::make_shared<const T>(Take<T>());
  }

  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace

bool DecodeRecordsV1(std::string_view bytes, core::JournalState& saved) {
  RecordReader reader(bytes);
  while (!reader.done()) {
    core::Record record = reader.Next(reader.Take<uint64_t>());
    // Format 1 had one set of names, in which a listener's began with its domain.
    auto* buffer = std::get_if<core::BufferRecord>(&record);
    if (buffer != nullptr && !buffer->owner_listener.empty()) {
      buffer->name = std::string(absl::StripPrefix(buffer->name, buffer->owner_listener + "::"));
    }
    saved.Apply(record);
  }
  return reader.ok();
}

}  // namespace mb::state
