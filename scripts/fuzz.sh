#!/usr/bin/env bash
# usage: scripts/fuzz.sh BUILD_FOLDER SECONDS NAME...
# Runs each fuzz target for that long, even after one has failed. `./dev fuzz` builds them first.
set -euo pipefail
inputs=$(cd "$(dirname "${BASH_SOURCE[0]}")/../tests/fuzz/inputs" && pwd)
build=$1
seconds=$2

status=0
for name in "${@:3}"; do
  work=$build/fuzz/$name
  mkdir -p "$work/corpus"
  if "$build/tests/bin/fuzz_$name" -max_total_time="$seconds" -max_len=4096 -timeout=25 \
    -print_funcs=0 -artifact_prefix="$work/" "$work/corpus" "$inputs/$name" >"$work/log" 2>&1; then
    echo "$name: $(tail -n 1 "$work/log")"
  else
    grep -v '^#[0-9]*[[:space:]][A-Za-z]' "$work/log" | tail -n 40
    echo "$name: failed; mend the fault, and keep its input in tests/fuzz/inputs/$name"
    status=1
  fi
done
exit "$status"
