#include "daemon/server/config/config.h"

#include <gtest/gtest.h>

#include "absl/strings/str_replace.h"
#include "common/base/status_macros.h"
#include "daemon/device/host_device.h"
#include "daemon/server/config/core_setup.h"
#include "tests/integration/expect.h"
#include "tests/support/printers.h"

namespace mb::server {
namespace {

using test::FailsWith;

constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;

constexpr const char* kSample = R"([daemon]
backend = "cuda"          # also socket, backing, admin_group and the rings' sizes

[[device]]
id = 0                    # or a UUID
budget = "90%"

[per_user]
max = "50%"

[[domain]]
name = "serving"
min = "10GiB"
max = "40GiB"
priority = 10
users = ["triton"]
pool = "best-fit"
)";

std::vector<device::DeviceInfo> DevicesOf(const std::vector<Bytes>& sizes) {
  return device::Describe(device::MakeHostDevices(sizes));
}

Config Parse(const std::string& text) { return ParseConfig(text, "b.toml").value(); }

// On two devices, of 8 GiB and 16 GiB.
absl::Status Check(const std::string& text) {
  MB_ASSIGN_OR_RETURN(const Config config, ParseConfig(text, "b.toml"));
  return CheckConfig(config, DevicesOf({GiB(8), GiB(16)}));
}

// The lines of `settings` start at line 3.
std::string Domain(const std::string& settings, const std::string& name = "a") {
  return "[[domain]]\nname = \"" + name + "\"\n" + settings + "\n";
}

core::DomainChange SettingsOf(const std::string& text) {
  return Parse(text).domains.at(0).steps.back().value;
}

TEST(Config, SpillingIsOnByDefaultWithAShareOfTheNodesMemory) {
  const auto spill = [](const std::string& text) {
    return MakeSettings(Parse(text), DevicesOf({GiB(8)})).value().spill;
  };
  EXPECT_TRUE(spill("").enabled);
  EXPECT_EQ(spill("").host_budget, spill("[spill]\nhost_budget = \"75%\"").host_budget);
  EXPECT_LT(spill("").host_budget, spill("[spill]\nhost_budget = \"100%\"").host_budget);
  EXPECT_EQ(spill("[spill]\nhost_budget = \"3G\"").host_budget, GiB(3));
  EXPECT_FALSE(spill("[spill]\nenabled = false").enabled);
  EXPECT_TRUE(
      FailsWith(Check("[spill]\nenabled = \"no\""), kInvalid, {"b.toml:2", "true or false"}));
}

TEST(Config, LoadsWithABomCrlfOrNoFinalNewline) {
  const std::string plain = kSample;
  const std::string crlf = absl::StrReplaceAll(plain, {{"\n", "\r\n"}});
  for (const std::string& text : {plain, "\xef\xbb\xbf" + plain, crlf, "\xef\xbb\xbf" + crlf,
                                  plain.substr(0, plain.size() - 1)}) {
    const Config config = Parse(text);
    EXPECT_TRUE(CheckConfig(config, DevicesOf({GiB(80)})).ok());
    EXPECT_TRUE(CheckConfigWithoutDevices(config).ok());
    EXPECT_EQ(MakeSettings(config, DevicesOf({GiB(80)})).value().devices[0].budget, GiB(72));
    EXPECT_EQ(config.per_user->max, SizeSpec::Share(500'000));
    EXPECT_EQ(SettingsOf(text).min, SizeSpec(GiB(10)));
    EXPECT_EQ(SettingsOf(text).users, std::vector<std::string>{"triton"});
    EXPECT_TRUE(FailsWith(CheckConfig(config, DevicesOf({GiB(8)})), kInvalid,
                          {"b.toml:13: min = \"10GiB\": "}));
  }
}

TEST(Config, SizesAreTextInAnyCaseOrIntegers) {
  const std::vector<std::pair<std::string, SizeSpec>> cases = {
      {"'8G'", SizeSpec(GiB(8))},
      {"'08G'", SizeSpec(GiB(8))},
      {"'8gib'", SizeSpec(GiB(8))},
      {"'8 GIB'", SizeSpec(GiB(8))},
      {"'0.5 gi'", SizeSpec(MiB(512))},
      {"'4gb'", SizeSpec(Bytes(4'000'000'000))},
      {"2_097_152", SizeSpec(MiB(2))},
      {"0", SizeSpec()},
      {"'12.5%'", SizeSpec::Share(125'000)},
      {"'Unlimited'", SizeSpec::Unlimited()},
  };
  for (const auto& [text, size] : cases) {
    EXPECT_EQ(SettingsOf(Domain("max = " + text)).max, size) << text;
  }
}

TEST(Config, ReadsEveryKey) {
  const Config config = Parse(R"(version = 1
[daemon]
socket = "/srv/b.sock"
backend = "HOST"
backing = "Vmm"
admin_group = 4242
failure_ring = 5
activity_ring = 6
stall_time = "1.5s"
[[device]]
id = "host-1"
budget = "3G"
[per_user]
max_guarantee = "1G"
max_priority = -2
[[domain]]
name = "a/b"
kind = "Cache"
devices = [1, "HOST-0"]
priority = -7
users = "ann"
groups = ["ml", 100]
pool = "First_Fit"
max_cached_bytes = "1%"
max_cached_buffers = 3
max_size_buckets = 4
reclaim_at = "2G"
)");
  EXPECT_EQ(config.socket, "/srv/b.sock");
  EXPECT_EQ(config.backend, device::Backend::kHost);
  EXPECT_EQ(config.backing, BackingPolicy::kVmm);
  EXPECT_EQ(config.admin_group, 4242U);
  EXPECT_EQ(config.failure_ring, 5U);
  EXPECT_EQ(config.activity_ring, 6U);

  const core::Settings settings = MakeSettings(config, DevicesOf({GiB(8), GiB(16)})).value();
  EXPECT_EQ(settings.timing.stall, std::chrono::milliseconds(1500));
  EXPECT_EQ(settings.devices[0].budget, GiB(8));
  EXPECT_EQ(settings.devices[1].budget, GiB(3));
  EXPECT_EQ(settings.per_user->max_guarantee, SizeSpec(GiB(1)));
  EXPECT_EQ(settings.per_user->max_priority, -2);

  const DomainConfig& domain = config.domains.at(0);
  const core::DomainChange& change = domain.steps.back().value;
  EXPECT_EQ(domain.name, "a/b");
  ASSERT_EQ(domain.devices.size(), 2U);
  EXPECT_EQ(domain.devices[0].value, "1");
  EXPECT_EQ(change.kind, DomainKind::kCache);
  EXPECT_EQ(change.priority, -7);
  EXPECT_EQ(change.users, std::vector<std::string>{"ann"});
  EXPECT_EQ(change.groups, (std::vector<std::string>{"ml", "100"}));
  EXPECT_EQ(change.pool, core::PoolPolicy::kFirstFit);
  EXPECT_EQ(change.max_cached_bytes, SizeSpec::Share(10'000));
  EXPECT_EQ(change.max_cached_buffers, 3U);
  EXPECT_EQ(change.max_size_buckets, 4U);
  EXPECT_EQ(change.reclaim_at, SizeSpec(GiB(2)));
  EXPECT_FALSE(change.min || change.max);
}

TEST(Config, AnEmptyFileMeansTheDefaults) {
  const Config config = Parse("");
  EXPECT_EQ(config.backend, device::Backend::kCuda);
  EXPECT_EQ(config.failure_ring, 4096U);
  EXPECT_EQ(config.activity_ring, 65536U);
  EXPECT_FALSE(config.per_user);
}

TEST(Config, AGuaranteeCountsOnlyOnItsDomainsDevices) {
  EXPECT_TRUE(
      Check(Domain("min = '12G'\ndevices = 1") + Domain("min = '8G'\ndevices = 0", "b")).ok());
}

TEST(Config, ADeviceListIsWrittenAsInTomlOrAsOnTheCommandLine) {
  const auto devices_of = [](const std::string& value) {
    std::string names;
    const Config config = Parse(Domain("devices = " + value));
    for (const Located<std::string>& id : config.domains.at(0).devices) names += id.value + ";";
    return names;
  };
  for (const char* all : {"'all'", "'ALL'", "['all']", "[]"}) EXPECT_EQ(devices_of(all), "") << all;
  for (const char* two : {"[0, 1]", "['0', '1']", "'0,1'", "'0, 1'"}) {
    EXPECT_EQ(devices_of(two), "0;1;") << two;
  }
}

TEST(Config, OneTableGivesSeveralDevicesABudget) {
  const Config config =
      Parse("[[device]]\nid = [0, 2]\nbudget = '1G'\n[[device]]\nid = 'all'\nbudget = '50%'");
  const core::Settings settings = MakeSettings(config, DevicesOf({GiB(8), GiB(8), GiB(8)})).value();
  EXPECT_EQ(settings.devices[0].budget, GiB(1));
  EXPECT_EQ(settings.devices[1].budget, GiB(4));
  EXPECT_EQ(settings.devices[2].budget, GiB(1));
}

TEST(Config, AnAbsentDeviceIsAWarningWithItsLine) {
  const std::string text =
      Domain("min = '12G'\ndevices = 'GPU-8932f937-d72c-4106-c12f-20bd9faed9f6'") +
      Domain("", "a/b") + "[[device]]\nid = 2\nbudget = '90G'";
  EXPECT_EQ(Check(text), absl::OkStatus());
  const std::vector<std::string> lines = AbsentDeviceWarnings(Parse(text), DevicesOf({GiB(8)}));
  ASSERT_EQ(lines.size(), 2U);
  EXPECT_TRUE(lines[0].starts_with("b.toml:9: id = 2: the daemon has no device '2'")) << lines[0];
  EXPECT_TRUE(lines[1].starts_with("b.toml:4: devices = ")) << lines[1];
}

struct Mistake {
  std::string text;
  std::string where;  // How the error starts, after the file's name.
  std::string hint;
};

void ExpectErrors(const std::vector<Mistake>& mistakes) {
  for (const Mistake& mistake : mistakes) {
    const absl::Status status = Check(mistake.text);
    EXPECT_TRUE(FailsWith(status, kInvalid, {mistake.hint})) << mistake.text;
    const std::string where = "b.toml:" + mistake.where + ": ";
    EXPECT_EQ(status.message().substr(0, where.size()), where);
  }
}

TEST(Config, ABadValueNamesFileLineAndValue) {
  ExpectErrors({
      {Domain("max = -1"), "3: max = -1", "not a size"},
      {Domain("max = '-1'"), "3: max = \"-1\"", "not a size"},
      {Domain("max = '1,5G'"), "3: max = \"1,5G\"", "1.5G"},
      {Domain("max = ''"), "3: max = \"\"", "not a size"},
      {Domain("max = 1.5"), "3: max = 1.5", "\"1.5G\""},
      {Domain("max = 8192"), "3: max = 8192", "8192M"},
      {Domain("min = '30'"), "3: min = \"30\"", "30G or 30%"},
      {"[[device]]\nid = 0\nbudget = 90", "3: budget = 90", "90G or 90%"},
      {"[per_user]\nmax_guarantee = 4", "2: max_guarantee = 4", "4G or 4%"},
      {Domain("devices = ['all', 0]"), "3: devices = [\"all\", 0]", "leave one out"},
      {Domain("devices = '0,,1'"), "3: devices = \"0,,1\"", "0,1 or all"},
      {Domain("max = true"), "3: max = true", "must be a size"},
      {Domain("max = '101%'"), "3: max = \"101%\"", "100%"},
      {Domain("max = '16E'"), "3: max = \"16E\"", "too large"},
      {Domain("priority = 2147483648"), "3: priority = 2147483648", "2147483647"},
      {Domain("priority = '1'"), "3: priority = \"1\"", "without quotes"},
      {Domain("max_cached_buffers = -1"), "3: max_cached_buffers = -1", "from 0"},
      {Domain("kind = 'store'"), "3: kind = \"store\"", "query, cache"},
      {Domain("pool = 1"), "3: pool = 1", "best-fit, first-fit, direct"},
      {Domain("users = ['a', '']"), "3: users = [\"a\", \"\"]", "a name"},
      {Domain("users = 'a, b'"), "3: users = \"a, b\"", "by itself"},
      {Domain("devices = [-1]"), "3: devices = [-1]", "from 0"},
      {"[daemon]\nbackend = 'rocm'", "2: backend = \"rocm\"", "cuda, host"},
      {"[daemon]\nbacking = 'uvm'", "2: backing = \"uvm\"", "vmm"},
      {"[daemon]\nmetrics = 'here'", "2: metrics = \"here\"", "HOST:PORT"},
      {"[daemon]\nfailure_ring = 0", "2: failure_ring = 0", "1 to 4194304"},
      {"[daemon]\nstall_time = 10", "2: stall_time = 10", "\"30s\""},
      {"[daemon]\nstall_time = '0s'", "2: stall_time = \"0s\"", "above zero"},
      {"[daemon]\nsocket = ''", "2: socket = \"\"", "path of a file"},
      {"[daemon]\nadmin_group = 'no such'", "2: admin_group = \"no such\"", "no such group"},
      {"[per_user]\nmax = 'half'", "2: max = \"half\"", "not a size"},
      {"version = 2\n[future]", "1: version = 2", "upgrade"},
      {"version = '1'", "1: version = \"1\"", "version 1"},
  });
}

TEST(Config, ABadShapeNamesFileLineAndValue) {
  ExpectErrors({
      {Domain("maximum = '1G'"), "3: maximum = \"1G\"", "unknown key 'maximum'; the keys here are"},
      {"[[domain]]\nnmae = 'a'", "2: nmae = \"a\"", "unknown key"},
      {"\n[deamon]", "2: [deamon]", "daemon, device"},
      {"backend = 'host'", "1: backend = \"host\"", "unknown key"},
      {"[daemon.rings]", "1: [rings]", "unknown key"},
      {"[[daemon]]", "1: [[daemon]]", "headed [daemon]"},
      {"[domain]\nname = 'a'", "1: [domain]", "[[domain]]"},
      {"domain = ['a']", "1: domain = \"a\"", "[[domain]]"},
      {"\n[[domain]]\nmax = '1G'", "2: [[domain]]", "'name' is missing"},
      {"[[device]]\nbudget = '1G'", "1: [[device]]", "'id' is missing"},
      {Domain("max = 1,5G"), "3: max = 1,5G", "need quotes"},
      {Domain("max = 08G"), "3: max = 08G", "need quotes"},
      {Domain("max = '1G'\nmax = '2G'"), "4: max = '2G'", "redefine"},
      {Domain("max =\u00a0'1G'"), "3: max =\u00a0'1G'", "plain spaces"},
      {"[daemon]\rbackend = 'host'", "1: [daemon]\\x0dbackend = 'host'", "LF or CRLF"},
      {Domain("max = \"1G"), "3: max = \"1G", "not valid TOML"},
      {Domain("") + Domain(""), "5: name = \"a\"",
       "duplicate domain; merge it with the first (b.toml:2"},
      {"[[device]]\nid = 1\n[[device]]\nid = 'HOST-1'", "4: id = \"HOST-1\"", "duplicate device"},
      {std::string("\xff\xfe[\0d\0", 6), "1", "save it as UTF-8"},
  });
}

TEST(Config, LimitsThatCannotHoldNameFileLineAndValue) {
  ExpectErrors({
      {Domain("min = '2G'\nmax = '1G'"), "3: min = \"2G\"", "above its max, 1 GiB"},
      {Domain("max = '50%'\nmin = '5G'"), "4: min = \"5G\"", "50%"},
      {Domain("min = '5G'") + Domain("min = '4G'", "b"), "6: min = \"4G\"", "budget of 8 GiB"},
      {Domain("min = '2G'", "a/b") + Domain("max = '1G'"), "3: min = \"2G\"", "max of 1 GiB"},
      {Domain("min = 'unlimited'"), "3: min = \"unlimited\"", "budget"},
      {Domain("min = '2G'") + "[[device]]\nid = 1\nbudget = '1G'", "3: min = \"2G\"", "device 1"},
      {"[[device]]\nid = 0\nbudget = '9G'", "3: budget = \"9G\"", "8 GiB"},
      {"[[device]]\nid = 'GPU-8932f937'", "2: id = \"GPU-8932f937\"", "a whole UUID"},
      {Domain("devices = [\n0,\n'GPU-x']"), "5: devices = \"GPU-x\"", "no device"},
      {Domain("max = '1G'", "a b"), "2: name = \"a b\"", "not a domain name"},
      {Domain("", "a\\n\\u001b"), "2: name = \"a\\x0a\\x1b\"", "not a domain name"},
  });
}

TEST(Config, NestingWithoutEndIsAnErrorNotACrash) {
  std::string dotted;
  while (dotted.size() < kMaxConfigBytes - 16) dotted += "a.";
  for (const std::string& text :
       {"[" + dotted + "a]", dotted + "a = 1", "a = " + std::string(100'000, '[')}) {
    EXPECT_TRUE(FailsWith(Check(text), kInvalid, {"b.toml:1: "}));
  }
  // The deepest that gets past the limit on dots, and the same spread over nested lists.
  const std::string key = dotted.substr(0, 2 * 8192) + "a";
  EXPECT_TRUE(FailsWith(Check(key + " = 1"), kInvalid, {"unknown key"}));
  std::string nested = "a = [";
  for (int i = 0; i < 100; ++i) nested += "{" + key.substr(key.size() - 2001) + " = [\n";
  EXPECT_TRUE(FailsWith(Check(nested), kInvalid, {"b.toml:9: ", "8192 dots"}));

  std::string names;
  for (int i = 0; i < 500; ++i) names += "'first.last" + std::to_string(i) + "', ";
  EXPECT_EQ(SettingsOf(Domain("users = [" + names + "]")).users->size(), 500U);
}

TEST(ConfigWithoutDevices, FindsWhatIsWrongOnAnyDevice) {
  const auto check = [](const std::string& text) { return CheckConfigWithoutDevices(Parse(text)); };
  EXPECT_TRUE(FailsWith(check(Domain("min = '2G'\nmax = '1G'")), kInvalid, {"b.toml:3"}));
  EXPECT_TRUE(FailsWith(check(Domain("min = '5G'") + "[[device]]\nid = 3\nbudget = '4G'"), kInvalid,
                        {"b.toml:3", "device 3", "4 GiB"}));
  EXPECT_TRUE(FailsWith(
      check(Domain("min = '5G'\ndevices = 'GPU-AB'") + "[[device]]\nid = 'gpu-ab'\nbudget = '4G'"),
      kInvalid, {"b.toml:3"}));
  EXPECT_TRUE(FailsWith(check(Domain("min = '60%'") + Domain("min = '50%'", "b")), kInvalid,
                        {"b.toml:6", "a device of 100 GiB"}));
  EXPECT_TRUE(FailsWith(check(Domain("devices = 'first'")), kInvalid, {"b.toml:3"}));
}

TEST(ConfigWithoutDevices, AcceptsWhatDependsOnTheDevice) {
  for (const std::string& text :
       {Domain("min = '25%'\nmax = '1G'"), Domain("min = '500G'\nmax = '1%'"),
        Domain("min = '50%'") + "[[device]]\nid = 0\nbudget = '1G'",
        Domain("min = '500G'") + "[[device]]\nid = 7\nbudget = '10%'"}) {
    EXPECT_EQ(CheckConfigWithoutDevices(Parse(text)), absl::OkStatus()) << text;
  }
}

}  // namespace
}  // namespace mb::server
