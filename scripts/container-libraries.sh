#!/usr/bin/env bash
# usage: scripts/container-libraries.sh LIBRARY_FOLDER DESTINATION
# Makes the folder that the device plugin gives to containers: the shim and the agent from
# LIBRARY_FOLDER, such as build/lib, with all that they need except glibc and the C++ runtime.
set -euo pipefail
# shellcheck source=scripts/libraries.sh
source "$(dirname "${BASH_SOURCE[0]}")/libraries.sh"

if (($# != 2)) || [[ -e $2 ]]; then
  echo "usage: $0 LIBRARY_FOLDER DESTINATION, where DESTINATION does not exist yet" >&2
  exit 2
fi
from=$1 destination=$2

mkdir -p "$destination"
cp "$from/libmembroker_agent.so" "$destination"
copy_libraries "$destination" "$from/libmembroker_agent.so"
relocate "$destination" "$destination"/*
make_private "$destination"

# glibc before 2.30 insists that a symbol with a version is in the library that the version names,
# and has these in libdl. See client/preload/shim/old_glibc.h.
shim=$destination/libmembroker_preload.so
strip -o "$shim" "$from/libmembroker_preload.so"
for name in dladdr dlerror dlopen dlvsym; do
  patchelf --clear-symbol-version "$name" "$shim"
done
