#!/usr/bin/env bash
# usage: scripts/bundle.sh BUILD_FOLDER
# Packs what cmake/Bundle.cmake lists into BUILD_FOLDER/bundle, in the build folder's own layout.
# `./dev bundle` builds it first.
set -euo pipefail

readonly LIMIT_MIB=56

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=scripts/libraries.sh
source "$scripts/libraries.sh"
cd "$1"
mapfile -t programs <bundle_programs.txt

rm -rf bundle
mkdir -p bundle/lib
cp --parents "${programs[@]}" examples/*.py examples/membroker/v1/*.py gpu_*tests.txt bundle/
cp "$scripts"/{gpu-checks.sh,hollow_wheel.py} bundle/
bundle=$PWD/bundle
(cd "$scripts/.." && cp --parents tests/gpu/run/*.{sh,py,cu,cuh} tests/bench/{sharing,spilling,workloads}/*.py "$bundle")
(cd "$scripts/.." && cp --parents tests/soak/{gpu_restarts,steady_job,victim}.py "$bundle")
# `./dev bench` compiles PyTorch's part where it runs.
(cd "$scripts/.." && cp --parents dev client/trace/step.h tests/bench/traces/*.csv \
  tests/bench/allocators/{*.py,contender.h,torch_contender.cpp} "$bundle")
gzip bundle/tests/bench/traces/*.csv
(cd "$scripts/.." && cp --parents tests/{client,gpu}/python/*.py tests/gpu/python/*.sh "$bundle")

copy_libraries bundle/lib "${programs[@]}"
cd bundle
relocate lib "${programs[@]}" lib/*
make_private lib "${programs[@]}"
cp -r ../lib/membroker lib/
wheel=$("$scripts/wheel.sh" .. .)
"$scripts/../.deps/python/bin/python" hollow_wheel.py split "$wheel"

size_mib=$(du --summarize --apparent-size --block-size=1M . | cut -f1)
if ((size_mib >= LIMIT_MIB)); then
  echo "$PWD takes $size_mib MiB, and must stay under $LIMIT_MIB MiB" >&2
  exit 1
fi
echo "$PWD takes $size_mib MiB. Copy it to a machine with a GPU, and run gpu-checks.sh in it."
