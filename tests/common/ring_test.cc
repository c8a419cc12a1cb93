#include <gtest/gtest.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <cctype>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "common/events/event_ring.h"
#include "tests/common/sample_events.h"
#include "tests/support/temp_dir.h"

namespace mb {
namespace {

using ring_format::Header;
using ring_format::Slot;

// A record in which the first, the last and many words between all depend on `sequence`.
Event Numbered(uint64_t sequence) {
  return {.sequence = sequence,
          .kind = EventKind::kGrant,
          .device = 3,
          .monotonic_ns = sequence,
          .wall_ns = ~sequence,
          .domain = std::string(kMaxDomainName, static_cast<char>('a' + sequence % 26)),
          .generation = sequence * 3,
          .bytes = Bytes(sequence * 5),
          .charge = ChargeId{sequence * 7}};
}

class RingTest : public testing::Test {
 protected:
  static RingSpec Spec(uint64_t capacity) { return {RingKind::kFailures, 3, "GPU-abc", capacity}; }

  EventRing Create(uint64_t capacity) const {
    return EventRing::Create(path_, Spec(capacity)).value();
  }
  EventRing Open() const { return EventRing::Open(path_).value(); }

  // A writer that starts, appends `count` numbered records and ends.
  void Record(uint64_t capacity, uint64_t count) const {
    EventRing ring = Create(capacity);
    while (count-- > 0) ring.Append(Numbered(ring.bounds().next_sequence));
  }

  template <typename T>
  void Overwrite(size_t offset, T value) const {
    std::fstream file(path_, std::ios::in | std::ios::out | std::ios::binary);
    file.seekp(static_cast<std::streamoff>(offset));
    file.write(reinterpret_cast<const char*>(&value), sizeof value);
  }

  // One letter for each sequence from 1 to the next: Available, Pending, Overwritten, Not yet.
  std::string States() const {
    const EventRing ring = Open();
    std::string states;
    for (uint64_t sequence = 1; sequence <= ring.bounds().next_sequence; ++sequence) {
      const RingRead read = ring.Read(sequence);
      states += static_cast<char>(std::toupper(Name(read.state).front()));
      if (read.state == ReadState::kAvailable) {
        EXPECT_EQ(read.event, Numbered(sequence));
      }
    }
    return states;
  }

  void ExpectUnreadable(const char* reason) const {
    const absl::Status status = EventRing::Open(path_).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    EXPECT_TRUE(absl::StrContains(status.message(), path_)) << status;
    EXPECT_TRUE(absl::StrContains(status.message(), reason)) << status;
  }

  const test::TempDir folder_;
  const std::string name_ = RingFileName(RingKind::kFailures, 3);
  const std::string path_ = folder_.Path(name_);
};

TEST_F(RingTest, FilesAndStatesHaveTheirDocumentedNames) {
  EXPECT_EQ(name_, "failures-3.ring");
  EXPECT_EQ(RingFileName(RingKind::kActivity, 0), "activity-0.ring");
  EXPECT_EQ(Name(ReadState::kNotYetRecorded), "not_yet_recorded");
  EXPECT_EQ(Name(ReadState{9}), "unknown(9)");
}

TEST_F(RingTest, EveryFieldReadsBack) {
  EXPECT_EQ(Create(4).Append(test::FullEvent()), 1U);
  EXPECT_EQ(Open().Read(1).event, test::FullEvent());
}

TEST_F(RingTest, AWaitKeepsTheStartOfItsCauseWhereOlderReadersDoNotLook) {
  Event wait{.kind = EventKind::kWait, .bytes = GiB(1), .enclosing_held = {GiB(2), GiB(3)}};
  const uint64_t present = ring_format::Encode(wait)[0];
  wait.wait_cause = std::string(kMaxWaitCause + 1, 'x');
  const ring_format::Payload payload = ring_format::Encode(wait);
  EXPECT_EQ(payload[0], present);
  wait.wait_cause.pop_back();
  EXPECT_EQ(ring_format::Decode(payload), wait);
}

TEST_F(RingTest, AbsentFieldsStayAbsentInASlotThatHadThem) {
  EventRing ring = Create(1);
  ring.Append(test::FullEvent());
  ring.Append({.kind = EventKind::kDeath, .uid = 0});
  const Event bare{.sequence = 2, .kind = EventKind::kDeath, .device = 3, .uid = 0};
  EXPECT_EQ(ring.Read(2).event, bare);
}

TEST_F(RingTest, AnyMixOfAbsentZeroAndUnknownValuesSurvives) {
  EventRing writer = Create(3);
  const EventRing reader = Open();
  std::mt19937_64 random(20240611);
  for (int round = 0; round < 20'000; ++round) {
    Event event = test::RandomEvent(random);
    event.sequence = writer.Append(event);
    ASSERT_EQ(reader.Read(event.sequence).event, event) << "round " << round;
  }
}

TEST_F(RingTest, BoundsFollowTheWriter) {
  EventRing writer = Create(3);
  const EventRing reader = Open();
  EXPECT_EQ(reader.bounds().capacity, 3U);
  EXPECT_EQ(reader.bounds().first_available, std::nullopt);
  EXPECT_EQ(reader.bounds().next_sequence, 1U);
  for (const uint64_t first : {1, 1, 1, 2, 3}) {
    const uint64_t sequence = writer.Append({});
    EXPECT_EQ(reader.bounds().first_available, first);
    EXPECT_EQ(reader.bounds().next_sequence, sequence + 1);
  }
}

TEST_F(RingTest, ReadsTellAvailableFromOverwrittenFromNotYetRecorded) {
  Record(/*capacity=*/3, /*count=*/5);
  EXPECT_EQ(States(), "OOAAAN");
  EXPECT_EQ(Open().Read(0).state, ReadState::kNotYetRecorded);
  EXPECT_EQ(Open().Read(UINT64_MAX).state, ReadState::kNotYetRecorded);
}

TEST_F(RingTest, TheRecordOfAWriterThatDiedAtItStaysPending) {
  Record(/*capacity=*/3, /*count=*/3);
  // The writer takes sequence 4, and dies once it has begun on the slot of sequence 1.
  Overwrite(offsetof(Header, next_sequence), uint64_t{5});
  EXPECT_EQ(Open().Read(4).state, ReadState::kPending);
  Overwrite(sizeof(Header), std::array<uint64_t, 4>{0, 0xff, 0xff, 0xff});
  EXPECT_EQ(States(), "OAAPN");

  Record(/*capacity=*/3, /*count=*/1);
  EXPECT_EQ(States(), "OOAPAN");
}

TEST_F(RingTest, ARestartContinuesTheSequences) {
  Record(/*capacity=*/4, /*count=*/0);
  Record(/*capacity=*/4, /*count=*/3);
  Record(/*capacity=*/4, /*count=*/2);
  EXPECT_EQ(States(), "OAAAAN");
}

TEST_F(RingTest, ASmallerRingKeepsTheNewestRecords) {
  Record(/*capacity=*/8, /*count=*/6);
  Record(/*capacity=*/2, /*count=*/0);
  EXPECT_EQ(States(), "OOOOAAN");
}

TEST_F(RingTest, ALargerRingDoesNotClaimWhatWasAlreadyLost) {
  Record(/*capacity=*/2, /*count=*/5);
  Record(/*capacity=*/8, /*count=*/1);
  EXPECT_EQ(States(), "OOOAAAN");
  EXPECT_EQ(Open().bounds().first_available, 4U);
}

TEST_F(RingTest, TheRingOfAnotherDeviceIsSetAside) {
  Record(/*capacity=*/4, /*count=*/2);
  RingSpec other = Spec(4);
  other.uuid = "GPU-def";
  EXPECT_EQ(EventRing::Create(path_, other).value().bounds().next_sequence, 1U);
  EXPECT_EQ(Open().spec().uuid, "GPU-def");
  EXPECT_EQ(EventRing::Open(path_ + ".old-1").value().Read(2).event, Numbered(2));
}

TEST_F(RingTest, ASecondWriterIsRefusedAndHarmsNothing) {
  EventRing first = Create(4);
  first.Append(Numbered(1));
  EXPECT_TRUE(absl::IsFailedPrecondition(EventRing::Create(path_, Spec(4)).status()));
  first.Append(Numbered(2));
  EXPECT_EQ(States(), "AAN");
}

TEST_F(RingTest, ACapacityOutOfRangeIsRefused) {
  for (const uint64_t capacity : {uint64_t{0}, EventRing::kMaxCapacity + 1, UINT64_MAX}) {
    EXPECT_TRUE(absl::IsInvalidArgument(EventRing::Create(path_, Spec(capacity)).status()));
  }
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path()));
}

TEST_F(RingTest, OtherFilesAreNotTakenForRings) {
  EXPECT_TRUE(absl::IsNotFound(EventRing::Open(path_).status()));
  ASSERT_EQ(mkfifo(path_.c_str(), 0600), 0);
  ExpectUnreadable("not a ring file");
  std::filesystem::remove(path_);
  for (const size_t size : {0, 100, 4096}) {
    folder_.Write(name_, std::string(size, 'x'));
    ExpectUnreadable("not a ring file");
  }
}

TEST_F(RingTest, DamagedFilesAreRefused) {
  const std::array<std::pair<size_t, uint32_t>, 5> damages = {
      {{offsetof(Header, slot_size), 8},
       {offsetof(Header, capacity), 0},
       {offsetof(Header, capacity), 5},
       {offsetof(Header, capacity), ~0U},
       {offsetof(Header, next_sequence), 0}}};
  for (const auto& [offset, value] : damages) {
    Record(/*capacity=*/4, /*count=*/2);
    Overwrite(offset, value);
    ExpectUnreadable("damaged");
  }
  Record(/*capacity=*/4, /*count=*/2);
  std::filesystem::resize_file(path_, std::filesystem::file_size(path_) - 1);
  ExpectUnreadable("cut short");
}

TEST_F(RingTest, AFileCutShortUnderItsWriterAndAReaderKillsNeitherAndTheSequencesGoOn) {
  constexpr uint64_t kCapacity = 64;
  constexpr size_t kWhole = sizeof(Header) + kCapacity * sizeof(Slot);
  // Emptied, cut after its first page, and emptied and grown again.
  const std::array<std::pair<size_t, size_t>, 3> cuts = {{{0, 0}, {4096, 4096}, {0, kWhole}}};
  for (const auto& [cut, grown] : cuts) {
    std::filesystem::remove(path_);
    EventRing writer = Create(kCapacity);
    for (uint64_t sequence = 1; sequence <= 40; ++sequence) writer.Append(Numbered(sequence));
    const EventRing reader = Open();
    std::filesystem::resize_file(path_, cut);
    std::filesystem::resize_file(path_, grown);

    EXPECT_EQ(reader.Read(40).state, ReadState::kOverwritten);
    EXPECT_TRUE(reader.cut_short());
    EXPECT_EQ(writer.Append(Numbered(41)), 41U);
    EXPECT_TRUE(writer.cut_short());
    EXPECT_EQ(writer.Read(40).state, ReadState::kOverwritten);

    ASSERT_EQ(writer.Rebuild(path_), absl::OkStatus());
    EXPECT_FALSE(writer.cut_short());
    writer.Append(Numbered(42));
    EXPECT_EQ(Open().bounds().first_available, 41U);
    for (const uint64_t sequence : {41, 42}) {
      EXPECT_EQ(Open().Read(sequence).event, Numbered(sequence));
    }
  }
}

TEST_F(RingTest, ANewerFormatIsRefusedByReadersAndKeptByWriters) {
  Record(/*capacity=*/4, /*count=*/2);
  Overwrite(offsetof(Header, version), uint32_t{2});
  ExpectUnreadable("ring format 2");

  const std::string newer = test::ReadFile(path_);
  Record(/*capacity=*/4, /*count=*/1);
  EXPECT_EQ(States(), "AN");
  EXPECT_EQ(test::ReadFile(path_ + ".old-1"), newer);
}

TEST_F(RingTest, WordsThatANewerWriterAddedAreIgnored) {
  Record(/*capacity=*/1, /*count=*/1);
  const size_t payload = sizeof(Header) + offsetof(Slot, payload);
  Overwrite(payload, ring_format::Encode(Numbered(1))[0] | uint64_t{1} << 32);
  Overwrite(payload + 14 * sizeof(uint64_t), UINT64_MAX);
  EXPECT_EQ(States(), "AN");
}

// Old files must stay readable, so these bytes may change only with a new version. They are those
// of a little-endian machine.
TEST_F(RingTest, FormatVersion1KeepsItsBytes) {
  const auto words = [](const std::vector<uint64_t>& values, size_t count) {
    std::string bytes(count * 8, '\0');
    for (size_t i = 0; i < values.size() * 8; ++i) {
      bytes[i] = static_cast<char>(values[i / 8] >> i % 8 * 8);
    }
    return bytes;
  };
  const auto text = [](std::string value, size_t size) {
    value.resize(size);
    return value;
  };
  const std::string golden =
      "MBRKRING" + words({0x188'00000001, 1, 0x3'00000001}, 3) + text("GPU-abc", 64) +
      words({0}, 4) + words({2}, 16) +
      // The slot: its sequence, the presence bits, and then one word a field.
      words({1, 0x0ffffffe}, 2) + words({1, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 4, 0x1c}, 9) +
      words({3, 8, 0x21, 0x5'00000007, 0x29, 0x2a, 0x6'00000002, 0x22, 0x23, 0x24}, 10) +
      words({0x25, 0x26, 0x27, 0x28, 0x17, 0x18, 0x19, 0x1b'0000001a}, 12) +
      text("vision/train", 128);

  Create(1).Append(test::FullEvent());
  EXPECT_EQ(absl::BytesToHexString(test::ReadFile(path_)), absl::BytesToHexString(golden));
  EXPECT_EQ(EventRing::Open(folder_.Write("golden", golden)).value().Read(1).event,
            test::FullEvent());
}

TEST_F(RingTest, AReaderRacingAMillionWrapsNeverSeesATornRecord) {
  constexpr uint64_t kCapacity = 2;
  constexpr uint64_t kRecords = kCapacity * 1'000'000;
  EventRing writer = Create(kCapacity);
  const EventRing reader = Open();
  std::atomic<uint64_t> whole = 0;
  std::atomic<bool> done = false;
  std::thread writing([&] {
    // On a busy machine it goes on until the reader has had its turns.
    for (uint64_t sequence = 1; sequence <= kRecords || whole < 1000; ++sequence) {
      writer.Append(Numbered(sequence));
      // A reader takes system calls, so it would otherwise never finish with a ring this small.
      if (sequence % 4096 == 0) std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    done = true;
  });

  uint64_t torn = 0;
  while (!done) {
    // The oldest record is the one that the writer is about to replace.
    const uint64_t sequence = reader.bounds().first_available.value_or(1);
    const RingRead read = reader.Read(sequence);
    if (read.state != ReadState::kAvailable) continue;
    ++whole;
    if (read.event != Numbered(sequence)) ++torn;
  }
  writing.join();
  EXPECT_EQ(torn, 0U) << "of " << whole << " records read";
}

// What the process's mappings of the file have resident.
uint64_t ResidentKibibytes(const std::string& path) {
  std::ifstream maps("/proc/self/smaps");
  uint64_t sum = 0;
  bool matches = false;
  for (std::string line; std::getline(maps, line);) {
    if (absl::StrContains(line, path)) matches = true;
    if (line.starts_with("Rss:") && std::exchange(matches, false))
      sum += std::stoull(line.substr(4));
  }
  return sum;
}

TEST_F(RingTest, AWriterKeepsLittleOfALargeRingResidentAndLosesNothing) {
  constexpr uint64_t kCapacity = 65536;
  // The kernel may map a few large folios at once.
  constexpr uint64_t kLittle = kCapacity * sizeof(Slot) / 1024 / 4;
  Record(kCapacity, kCapacity);
  EventRing ring = Create(kCapacity);
  EXPECT_LT(ResidentKibibytes(path_), kLittle);
  for (uint64_t count = 0; count < kCapacity / 2; ++count) {
    ring.Append(Numbered(ring.bounds().next_sequence));
  }
  EXPECT_LT(ResidentKibibytes(path_), kLittle);
  for (uint64_t sequence = kCapacity / 2 + 1; sequence < ring.bounds().next_sequence; ++sequence) {
    ASSERT_TRUE(ring.Read(sequence).event == Numbered(sequence)) << sequence;
  }
  EXPECT_LT(ResidentKibibytes(path_), kLittle);
}

}  // namespace
}  // namespace mb
