// The library's own message classes, against bytes that follow protobuf's encoding guide. Every
// integration test also has the daemon read them with protobuf itself.

#include <gtest/gtest.h>

#include <random>

#include "membroker/v1/broker.pb.h"
#include "proto/convert.h"

namespace mb {
namespace {

using namespace std::string_literals;

TEST(MessagesTest, DefaultsAreLeftOutUnlessTheFieldHasPresence) {
  v1::ShrinkRequest request;
  request.set_size_bytes(0);
  EXPECT_EQ(request.SerializeAsString(), "");
  request.set_slack_bytes(0);
  request.set_client_id(300);
  EXPECT_EQ(request.SerializeAsString(), "\x08\xac\x02\x28\x00"s);
  v1::AttachRequest attach;
  attach.mutable_job();
  EXPECT_EQ(attach.SerializeAsString(), "\x12\x00"s);
}

TEST(MessagesTest, ANegativeNumberTakesTenBytes) {
  v1::Job job;
  job.set_priority(-2);
  EXPECT_EQ(job.SerializeAsString(), "\x20\xfe\xff\xff\xff\xff\xff\xff\xff\xff\x01");
  v1::Job read;
  ASSERT_TRUE(read.ParseFromString(job.SerializeAsString()));
  EXPECT_EQ(read.priority(), -2);
}

TEST(MessagesTest, SettingOneOfAOneofClearsTheOther) {
  v1::Size size;
  size.set_bytes(1);
  size.set_millionths(2);
  EXPECT_FALSE(size.has_bytes());
  EXPECT_EQ(size.SerializeAsString(), "\x10\x02");
}

TEST(MessagesTest, NumbersAreReadPackedOrNotAndUnknownFieldsAreSkipped) {
  v1::FreeRequest request;
  ASSERT_TRUE(request.ParseFromString("\x1a\x02\x01\x02\x7a\x01x\x18\x03\x78\x05"));
  EXPECT_EQ(request.ids(), (std::vector<uint64_t>{1, 2, 3}));
  EXPECT_EQ(request.SerializeAsString(), "\x1a\x03\x01\x02\x03");
}

TEST(MessagesTest, MalformedBytesAreRefusedOrReadButNeverOverrun) {
  v1::AttachResponse response;
  EXPECT_FALSE(response.ParseFromString("\x12\x05ok"));  // Shorter than it says.
  EXPECT_FALSE(response.ParseFromString("\x10\x01"));    // A number for a text.
  response.set_domain("default/job");
  response.add_devices()->set_uuid("GPU-0");
  response.mutable_timers()->set_reclaim_ms(1000);
  std::mt19937 random(1);
  for (int round = 0; round < 10'000; ++round) {
    std::string bytes = response.SerializeAsString();
    bytes[random() % bytes.size()] = static_cast<char>(random());
    bytes.resize(bytes.size() - random() % 3);
    v1::AttachResponse read;
    v1::AttachResponse again;
    if (!read.ParseFromString(bytes)) continue;
    ASSERT_TRUE(again.ParseFromString(read.SerializeAsString()));
    ASSERT_EQ(again.SerializeAsString(), read.SerializeAsString());
  }
}

}  // namespace
}  // namespace mb
