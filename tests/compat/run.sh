#!/usr/bin/env bash
# usage: tests/compat/run.sh BUILD_FOLDER PYTEST_OPTION...
# Runs this folder's tests on the stand-in driver; forms_plugin.py has the options. A program that has
# lost its environment looks for a daemon in the usual places, so the tests get a /tmp and a /run of
# their own. The rest of the machine is read-only, and every process ends with this one.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build=$(realpath "$1")

sandbox=(bwrap --die-with-parent --unshare-pid --unshare-net --ro-bind / / --proc /proc --dev /dev
  --tmpfs /tmp --tmpfs /run)
# These may be in /tmp.
for folder in "$root" "$build" "$build-portable"; do
  sandbox+=(--bind-try "$folder" "$folder")
done
if ! "${sandbox[@]}" true; then
  echo "this machine allows no namespaces" >&2
  exit 77
fi

exec "${sandbox[@]}" --chdir "$root/tests/compat" --clearenv --setenv PATH "/usr/bin:$PATH" \
  --setenv HOME /tmp --setenv MEMBROKER_BUILD_DIR "$build" \
  "$build/tests/bin/with_stand_in" \
  "$root/.deps/python/bin/python" -B -m pytest -p forms_plugin "${@:2}"
