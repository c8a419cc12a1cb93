// Runs the simulation over a range of seeds.
//
//   simulate [--seed=FIRST] [--seeds=COUNT] [--seconds=LIMIT] [--bursts|--spills]

#include <chrono>
#include <cstdio>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "tests/simulation/simulation.h"

int main(int argc, char** argv) {
  constexpr uint64_t kStepsEach = 20'000;
  uint64_t first = 1;
  uint64_t seeds = 1;
  uint64_t seconds = 1'000'000;
  std::string kind;
  for (int index = 1; index < argc; ++index) {
    absl::string_view flag = argv[index];
    const auto reads = [&](absl::string_view name, uint64_t* value) {
      return absl::ConsumePrefix(&flag, name) && absl::SimpleAtoi(flag, value);
    };
    if (flag == "--bursts" || flag == "--spills") {
      kind = " " + std::string(flag);
    } else if (!reads("--seed=", &first) && !reads("--seeds=", &seeds) &&
               !reads("--seconds=", &seconds)) {
      absl::FPrintF(stderr,
                    "cannot use '%s'\nusage: simulate [--seed=FIRST] [--seeds=COUNT] "
                    "[--seconds=LIMIT] [--bursts|--spills]\n",
                    argv[index]);
      return 2;
    }
  }

  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(seconds);
  mb::core::Outcome all;
  uint64_t crowded_steps = 0;
  uint64_t seed = first;
  for (; seed - first < seeds && std::chrono::steady_clock::now() < end; ++seed) {
    const mb::core::Outcome one = kind == " --bursts" ? mb::core::SimulateBursts(seed)
                                  : kind == " --spills"
                                      ? mb::core::SimulateSpills(seed, /*faults=*/true)
                                      : mb::core::SimulateChaos(seed, kStepsEach);
    if (!one.violation.empty()) {
      absl::PrintF("%s\nreplay with --seed=%d%s\n", one.violation, seed, kind);
      return 1;
    }
    all.steps += one.steps;
    all.digest = all.digest * 31 + one.digest;
    if (one.most_clients >= 200) crowded_steps += one.steps;
    for (const auto& [name, count] : one.counts) all.counts[name] += count;
  }
  for (const auto& [name, count] : all.counts) absl::PrintF("%12d  %s\n", count, name);
  absl::PrintF("digest of all answers and records: %016x\n", all.digest);
  absl::PrintF("%d seeds, %d steps (%d with 200 clients or more at once), no violation\n",
               seed - first, all.steps, crowded_steps);
  return 0;
}
