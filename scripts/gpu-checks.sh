#!/usr/bin/env bash
# Runs a bundle's GPU tests on the first visible GPU, which nothing else should be using. A missing
# GPU is a failure. Arguments go to each test program, such as --gtest_filter='*Killed*'.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")" || exit

used_memory() { nvidia-smi --query-gpu=memory.used --format=csv,noheader | paste -sd ' '; }

if ! nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader; then
  echo "nvidia-smi finds no GPU; run this on a machine that has one" >&2
  exit 1
fi
before=$(used_memory)

failed=()
for backing in auto ipc vmm; do
  mapfile -t programs <"gpu_${backing}_tests.txt" || exit
  for program in "${programs[@]}"; do
    echo "== $program ($backing)"
    MEMBROKER_TEST_GPU=required MEMBROKER_TEST_BACKING=$backing "$program" --gtest_brief=1 "$@" ||
      failed+=("$program ($backing)")
  done
done

# The driver takes a moment to clear up after a process.
deadline=$((SECONDS + 10))
until after=$(used_memory) && [[ $after == "$before" ]] || ((SECONDS > deadline)); do sleep 0.2; done
echo "== nvidia-smi: $before used before, $after after"
[[ $after == "$before" ]] || failed+=("the used memory did not return to its starting figure")

if ((${#failed[@]} > 0)); then
  printf 'failed: %s\n' "${failed[@]}" >&2
  exit 1
fi
echo "all GPU checks passed"
