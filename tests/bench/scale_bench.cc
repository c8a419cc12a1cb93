// What 1,000 idle clients cost the daemon, and how many reservations it serves beside them, with
// everything on 8 cores. It measures each backing if there is a GPU, and else the host backend.

#include <sched.h>

#include <ctime>
#include <fstream>
#include <iostream>
#include <thread>

#include "membroker/membroker.hpp"
#include "tests/bench/samples.h"
#include "tests/support/gpu.h"
#include "tests/support/test_daemon.h"

namespace mb::test {
namespace {

using namespace std::chrono_literals;

constexpr int kCores = 8;
constexpr int kProcesses = 8;
constexpr int kLoadRounds = 5;

struct Plan {
  int clients_each = 125;
  Duration idle = 3s;  // Three of the daemon's readings of a GPU.
  Duration load = 100ms;
};

// Connects its clients, each on a connection of its own, with a notice stream and a reservation.
// Then, for each line of input, one of them reserves and releases until that instant.
int CrowdMain(int count) {
  const membroker::AllocateOptions options{.device = membroker::DaemonDevice(0)};
  std::vector<membroker::Client> clients;
  std::vector<membroker::Reservation> reservations;
  for (int i = 0; i < count; ++i) {
    const membroker::Client& client = clients.emplace_back(membroker::Client::Connect());
    client.OnPressure([](const membroker::Pressure& /*pressure*/) {});
    reservations.push_back(client.Reserve(MiB(1).count(), options));
  }
  std::cout << "ready" << std::endl;
  for (int64_t until = 0; std::cin >> until;) {
    uint64_t done = 0;
    for (; SystemClock().Now() < Instant(Duration(until)); ++done) {
      clients.front().Reserve(MiB(1).count(), options);
    }
    std::cout << done << std::endl;
  }
  return 0;
}

// Children inherit the choice. Returns how many cores there are.
int KeepToCores(int most) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  for (int core = CPU_SETSIZE - 1; CPU_COUNT(&cores) > most; --core) CPU_CLR(core, &cores);
  sched_setaffinity(0, sizeof cores, &cores);
  return CPU_COUNT(&cores);
}

double ResidentMebibytes(pid_t pid) {
  std::ifstream status("/proc/" + std::to_string(pid) + "/status");
  double kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmRSS:" && status >> kibibytes) return kibibytes / 1024;
  }
  throw std::runtime_error("the daemon's resident size cannot be read");
}

Duration CpuTime(pid_t pid) {
  clockid_t clock = 0;
  timespec used{};
  if (clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &used) != 0) {
    throw std::runtime_error("the daemon's CPU time cannot be read");
  }
  return std::chrono::seconds(used.tv_sec) + Duration(used.tv_nsec);
}

std::string Answer(Child& child) {
  if (std::optional<std::string> line = child.ReadLine()) return *std::move(line);
  throw std::runtime_error("a client process failed: " + child.err());
}

double ReservationsPerSecond(std::vector<Child>& crowd, Duration span) {
  double done = 0;
  const Duration taken = Time([&] {
    const Duration until = (SystemClock().Now() + span).time_since_epoch();
    for (Child& child : crowd) child.WriteLine(std::to_string(until.count()));
    for (Child& child : crowd) done += std::stod(Answer(child));
  });
  return done / std::chrono::duration<double>(taken).count();
}

void Measure(const std::string& name, const DaemonOptions& options, const Plan& plan) {
  const TestDaemon daemon(options);
  const double alone = ResidentMebibytes(daemon.pid());
  std::vector<Child> crowd;
  crowd.reserve(kProcesses);
  for (int i = 0; i < kProcesses; ++i) {
    crowd.push_back(
        daemon.Spawn({TestProgram("scale_bench"), "--crowd", std::to_string(plan.clients_each)}));
  }
  for (Child& child : crowd) Answer(child);

  const Duration before = CpuTime(daemon.pid());
  const Duration idle = Time([&] { std::this_thread::sleep_for(plan.idle); });
  const double share = 100 * Micros(CpuTime(daemon.pid()) - before) / Micros(idle);
  const double resident = ResidentMebibytes(daemon.pid());
  std::vector<double> rates(kLoadRounds);
  for (double& rate : rates) rate = ReservationsPerSecond(crowd, plan.load);

  std::printf("| %s | %zu | %.0f | %.0f, %s | %.2f, %s | %s, %s | %.0f |\n", name.c_str(),
              daemon.Device().clients.size(), alone, resident, Verdict(resident < 100), share,
              Verdict(share < 1), Spread(rates).c_str(), Verdict(Median(rates) >= 20'000),
              ResidentMebibytes(daemon.pid()));
}

void MeasureAll(const Plan& plan) {
  std::printf(
      "The daemon and %d client processes on %d cores. Each reservation is also released; the rate "
      "is\nthe median of %d rounds, with the quartiles.\n\n"
      "| Daemon | Clients | MiB without them | MiB resident (under 100) | %% of a core, idle "
      "(under "
      "1) | Reservations a second (20,000) | MiB after them |\n|---|---|---|---|---|---|---|\n",
      kProcesses, KeepToCores(kCores), kLoadRounds);
  if (!Gpu::WhyNotReal().empty()) return Measure("host", {}, plan);
  for (const BackingPolicy backing : {BackingPolicy::kIpc, BackingPolicy::kVmm}) {
    Measure("cuda, " + NameOf(backing),
            {.backend = TestBackend::kCuda,
             .environment = {{"CUDA_VISIBLE_DEVICES", Gpu::Get().uuid()}},
             .backing = backing},
            plan);
  }
}

}  // namespace
}  // namespace mb::test

int main(int argc, char** argv) {
  using namespace std::chrono_literals;
  const std::string_view flag = argc > 1 ? argv[1] : "";
  try {
    if (argc == 3 && flag == "--crowd") return mb::test::CrowdMain(std::stoi(argv[2]));
    if (argc > 2 || (argc == 2 && flag != "--small")) {
      std::fputs("usage: scale_bench [--small]\n", stderr);
      return 2;
    }
    mb::test::MeasureAll(argc == 1 ? mb::test::Plan() : mb::test::Plan{3, 10ms, 10ms});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
