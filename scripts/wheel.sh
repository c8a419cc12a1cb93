#!/usr/bin/env bash
# usage: scripts/wheel.sh BUILD_FOLDER DESTINATION
# Packs a wheel from what BUILD_FOLDER has built. `./dev wheel` builds that first.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

rm -f "$2"/membroker-*.whl
"$root/.deps/python/bin/python" -m pip wheel --quiet --disable-pip-version-check --no-deps \
  --no-build-isolation --config-settings "cmake.define.MEMBROKER_PREBUILT=$(realpath "$1")" \
  --wheel-dir "$2" "$root"
ls "$2"/membroker-*.whl
