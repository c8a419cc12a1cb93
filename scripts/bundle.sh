#!/usr/bin/env bash
# usage: scripts/bundle.sh BUILD_FOLDER
# Packs what cmake/Bundle.cmake lists into BUILD_FOLDER/bundle, in the build folder's own layout.
# `./dev bundle` builds it first.
set -euo pipefail

readonly LIMIT_MIB=50
# The other machine's own: glibc must match its loader, and the driver its kernel module. An
# older C++ runtime, loaded into a program by `membroker run`, would displace the one that it needs.
readonly LEFT_OUT='^(ld-linux.*|lib(c|m|dl|pthread|resolv|rt|stdc\+\+|gcc_s|cuda|nvidia-.*)\.so.*)$'

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
cd "$1"
mapfile -t programs <bundle_programs.txt

rm -rf bundle
mkdir -p bundle/lib
cp --parents "${programs[@]}" examples/*.py examples/membroker/v1/*.py gpu_*tests.txt bundle/
cp "$scripts/gpu-checks.sh" bundle/
bundle=$PWD/bundle
(cd "$scripts/.." && cp --parents tests/gpu/run/*.{sh,py,cu} tests/bench/sharing/*.py "$bundle")
# `./dev bench` compiles PyTorch's part where it runs.
(cd "$scripts/.." && cp --parents dev client/trace/step.h tests/bench/traces/*.csv \
  tests/bench/allocators/{*.py,contender.h,torch_contender.cpp} "$bundle")
gzip bundle/tests/bench/traces/*.csv

ldd "${programs[@]}" | awk '$2 == "=>" { print $1, $3 }' | sort -u | while read -r name path; do
  if [[ ! -f $path ]]; then
    echo "the library $name is missing on this machine" >&2
    exit 1
  fi
  [[ $name =~ $LEFT_OUT ]] || cp --dereference "$path" "bundle/lib/$name"
done

cd bundle
for file in "${programs[@]}" lib/*; do
  strip "$file"
  patchelf --set-rpath "\$ORIGIN/$(realpath --relative-to="$(dirname "$file")" lib)" "$file"
done

size_mib=$(du --summarize --apparent-size --block-size=1M . | cut -f1)
if ((size_mib >= LIMIT_MIB)); then
  echo "$PWD takes $size_mib MiB, and must stay under $LIMIT_MIB MiB" >&2
  exit 1
fi
echo "$PWD takes $size_mib MiB. Copy it to a machine with a GPU, and run gpu-checks.sh in it."
