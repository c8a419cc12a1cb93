#!/usr/bin/env bash
# usage: tests/upgrade/build_release.sh FOLDER
# Builds release 0.1.0 from the git history, into FOLDER/build. `./dev check-upgrade` runs it.
set -euo pipefail

readonly RELEASE=a513a24

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
folder=$(realpath -m "$1")
if [[ ! -f $folder/CMakeLists.txt ]]; then
  if ! git -C "$root" cat-file -e "$RELEASE^{commit}"; then
    echo "this clone lacks the commit $RELEASE; run: git fetch --unshallow" >&2
    exit 1
  fi
  mkdir -p "$folder"
  git -C "$root" archive "$RELEASE" | tar -x -C "$folder"
  ln -s "$root/.deps" "$folder/.deps"
fi
cmake -S "$folder" --preset default -DMEMBROKER_TESTS=OFF -DMEMBROKER_PYTHON=ON --log-level=WARNING
cmake --build "$folder/build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
  --target python_package membroker-device-plugin
