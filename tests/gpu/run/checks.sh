#!/usr/bin/env bash
# usage: checks.sh [LOG_FOLDER [PATTERN]]
# Runs unmodified programs under `membroker run` on a real GPU, most at once, under a private daemon,
# and prints a table. PATTERN, a regular expression, chooses checks by name. The full output goes to
# LOG_FOLDER/run-checks.log. Exits 77 without a GPU that has room, or without the frameworks.
set -uo pipefail

# shellcheck source=tests/gpu/run/harness.sh
source "$(dirname "${BASH_SOURCE[0]}")/harness.sh"

# capped NAME CAP COMMAND...: the command as a job with that cap.
capped() { check "$1" membroker run --domain "$1" --max "$2" -- "${@:3}"; }

# crowded NAME COMMAND...: the command as a job in a domain of 2 GiB, which a waiter will share.
crowded() {
  membroker domain set "$1" --max 2G >/dev/null
  check "$1" membroker run --domain "$1" -- "${@:2}"
}

torch=(python3 "$here/torch_checks.py")
capped torch-compile 2G "${torch[@]}" compiled
capped torchrun-nccl 3G python3 -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
  --nproc-per-node 1 "$here/torch_checks.py" collective
# At the cap the child waits in case its parent frees something, by default for five minutes.
check torch-multiprocessing membroker run --domain torch-multiprocessing --max 2G --wait 2s -- \
  "${torch[@]}" processes
capped torch-dataloader 1G "${torch[@]}" loader
for allocator in native=backend:native expandable=expandable_segments:True async=backend:cudaMallocAsync; do
  with=(env "PYTORCH_CUDA_ALLOC_CONF=${allocator#*=}" "${torch[@]}")
  capped "torch-${allocator%=*}" 1G "${with[@]}" plain
  capped "graphs-${allocator%=*}" 1G "${with[@]}" graphs
  crowded "idle-${allocator%=*}" "${with[@]}" idle
done
capped cupy 1G python3 "$here/cupy_checks.py" plain
crowded idle-cupy python3 "$here/cupy_checks.py" idle
capped numba 1G python3 "$here/numba_check.py"
mkdir "$scratch/jax"
for n in 1 2 3 4; do
  capped "jax-$n" 4G python3 "$here/jax_check.py" "$scratch/jax" 4
done
for stream in legacy per-thread; do
  # shellcheck disable=SC2016
  capped "static-$stream" 1G sh -c \
    'nvcc -std=c++17 -arch=native -cudart static --default-stream "$1" -o "$2" "$3" && "$2"' \
    sh "$stream" "$scratch/static-$stream" "$here/static_runtime.cu"
done

# These fill the GPU, so each runs alone.
for name in check_nvml check_context check_waits report_jax report_cost; do
  wait_for_checks
  check "alone-${name#*_}" python3 "$here/shortage_checks.py" "$name"
done
report run-checks.log
