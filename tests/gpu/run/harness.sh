# shellcheck shell=bash
# Sourced by a script of checks, whose arguments are [LOG_FOLDER [PATTERN]]. Starts a private daemon,
# or exits 77 without a GPU that has room, or without the frameworks.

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

ulimit -c 0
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
    timeout --signal=ABRT --kill-after=3 "$LIMIT_S" "${@:2}" 3>&-
    echo "$? $SECONDS" >"$scratch/$name.result"
    echo "$name ended (exit code, seconds): $(<"$scratch/$name.result")" >&3
  } 3>&2 &>"$scratch/$name.log" </dev/null &
  names+=("$name")
  pids+=($!)
}

wait_for_checks() {
  ((${#pids[@]} == 0)) || wait "${pids[@]}"
  pids=()
}

# report LOG_NAME: prints the table once all checks have ended, and fails if one did.
report() {
  wait_for_checks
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
  } &>"$logs/$1"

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
  echo "$((${#names[@]} - failed)) of ${#names[@]} passed; the output is in $logs/$1"
  ((failed == 0))
}
