#!/usr/bin/env bash
# usage: checks.sh [LOG_FOLDER [PATTERN]]
# Runs unmodified programs under `membroker run` on a real GPU, most at once, under a private daemon,
# and prints a table. PATTERN, a regular expression, chooses checks by name. The full output goes to
# LOG_FOLDER/run-checks.log. Exits 77 without a GPU that has room, or without the frameworks.
set -uo pipefail

readonly NEEDED_MIB=66000 LIMIT_S=${MEMBROKER_CHECK_SECONDS:-240}
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
logs=${1:-.}
pattern=${2:-.}
bin=${MEMBROKER_BIN:-$here/../../../bin}
[[ -d $bin ]] || bin=$here/../../../build/bin

skip() {
  echo "skipped: $1"
  [[ ${MEMBROKER_TEST_GPU:-} == required ]] && exit 1
  exit 77
}

gpu=$(nvidia-smi --id=0 --query-gpu=uuid,memory.free --format=csv,noheader,nounits 2>/dev/null) ||
  skip "nvidia-smi finds no GPU"
((${gpu#*, } >= NEEDED_MIB)) || skip "GPU 0 has ${gpu#*, } MiB free, and the checks need $NEEDED_MIB"
command -v nvcc >/dev/null || skip "nvcc is not on the PATH"
for module in torch cupy jax numba pynvml; do
  python3 -c "import importlib.util as u, sys; sys.exit(not u.find_spec('$module'))" ||
    skip "python3 has no module $module"
done

mkdir -p "$logs" || exit
scratch=$(mktemp -d)
export PATH=$bin:$PATH MEMBROKER_SOCKET=$scratch/broker.sock CUDA_VISIBLE_DEVICES=${gpu%,*}
export PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
export TORCHINDUCTOR_CACHE_DIR=$scratch/inductor CUPY_CACHE_DIR=$scratch/cupy
export NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
unset PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF "${!XLA_PYTHON_CLIENT_@}"

membrokerd 2>"$scratch/daemon.log" &
daemon=$!
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$scratch"' EXIT
until membroker status &>/dev/null; do
  if ! kill -0 "$daemon" 2>/dev/null; then
    cat "$scratch/daemon.log" >&2
    exit 1
  fi
  sleep 0.1
done

names=()
pids=()
# check NAME COMMAND...: starts the command in the background, with a domain called NAME.
check() {
  local name=$1
  [[ $name =~ $pattern ]] || return 0
  membroker domain set "$name" >/dev/null
  {
    SECONDS=0
    # A check that hangs is aborted, so that Python prints where.
    timeout --signal=ABRT --kill-after=3 "$LIMIT_S" "${@:2}"
    echo "$? $SECONDS" >"$scratch/$name.result"
  } &>"$scratch/$name.log" </dev/null &
  names+=("$name")
  pids+=($!)
}

# capped NAME CAP COMMAND...: the command as a job with that cap.
capped() { check "$1" membroker run --domain "$1" --max "$2" -- "${@:3}"; }

# crowded NAME COMMAND...: the command as a job in a domain of 2 GiB, which a waiter will share.
crowded() {
  membroker domain set "$1" --max 2G >/dev/null
  check "$1" membroker run --domain "$1" -- "${@:2}"
}

ulimit -c 0
torch=(python3 "$here/torch_checks.py")
capped torch-compile 2G "${torch[@]}" compiled
capped torchrun-nccl 3G python3 -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
  --nproc-per-node 1 "$here/torch_checks.py" collective
capped torch-multiprocessing 2G "${torch[@]}" processes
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
  ((${#pids[@]} == 0)) || wait "${pids[@]}"
  pids=()
  check "alone-${name#*_}" python3 "$here/shortage_checks.py" "$name"
done
((${#pids[@]} == 0)) || wait "${pids[@]}"
if ((${#names[@]} == 0)); then
  echo "no check matches '$pattern'" >&2
  exit 2
fi

{
  for name in "${names[@]}" daemon; do
    echo "==== $name"
    cat "$scratch/$name.log"
  done
  echo "==== failures"
  membroker events
  echo "==== status"
  membroker status
} &>"$logs/run-checks.log"

failed=0
for name in "${names[@]}"; do
  read -r code seconds <"$scratch/$name.result"
  if ((code == 0)); then
    verdict=ok
    detail=$(sed -n 's/^saw: //p' "$scratch/$name.log" | paste -sd ';')
  else
    verdict="exit $code"
    detail=$(grep -v '^membroker' "$scratch/$name.log" | tail -n 1)
    failed=$((failed + 1))
  fi
  printf '%-22s %-8s %3s s  %.170s\n' "$name" "$verdict" "$seconds" "$detail"
done
echo "$((${#names[@]} - failed)) of ${#names[@]} passed; the output is in $logs/run-checks.log"
((failed == 0))
