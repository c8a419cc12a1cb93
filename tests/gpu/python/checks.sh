#!/usr/bin/env bash
# usage: checks.sh PYTHON
# Runs the Python package's checks on the first GPU, with both backings. PYTHON needs membroker,
# pytest, grpcio, PyTorch, CuPy, JAX and Numba; install.sh makes one.
set -euo pipefail

readonly LIMIT_S=${MEMBROKER_CHECK_SECONDS:-240}
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
shared=$here/../../client/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python=$1

export MEMBROKER_TEST_TORCH=required XLA_PYTHON_CLIENT_PREALLOCATE=false PYTHONPATH=$shared
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1
names=()
pids=()
# check NAME PYTEST_ARGUMENT...
check() {
  # A check that hangs is aborted, so that Python prints where.
  timeout --signal=ABRT --kill-after=3 "$LIMIT_S" "$python" -m pytest -q --tb=short --noconftest \
    -p conftest -p no:cacheprovider "${@:2}" >"$scratch/$1.log" 2>&1 &
  names+=("$1")
  pids+=($!)
}

for backing in ipc vmm; do
  check "streams-$backing" --backing "$backing" "$shared/cuda_test.py"
  check "arrays-$backing" --backing "$backing" "$here/frameworks_test.py" -k 'not allocates'
  check "allocators-$backing" --backing "$backing" "$here/frameworks_test.py" -k allocates
  check "share-$backing" --backing "$backing" "$shared/torch_test.py" -k 'not P8 and not jobs'
  check "run-$backing" --backing "$backing" "$shared/torch_test.py" -k jobs
done
check imports --backing ipc "$shared/torch_test.py" -k P8

failed=()
for i in "${!names[@]}"; do
  if wait "${pids[i]}"; then
    echo "${names[i]}: $(tail -n 1 "$scratch/${names[i]}.log")"
  else
    echo "${names[i]}: FAILED"
    failed+=("${names[i]}")
  fi
done
# After a fault the context is lost, so only a check's first errors tell anything.
for name in "${failed[@]}"; do
  echo "== $name"
  head -n 120 "$scratch/$name.log"
done
((${#failed[@]} == 0))
