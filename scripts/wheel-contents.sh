#!/usr/bin/env bash
# usage: scripts/wheel-contents.sh CMAKE BUILD_FOLDER DESTINATION
# Lays out the wheel: the Python package, with the programs and all their libraries inside it.
# cmake/Wheel.cmake runs it.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/libraries.sh
source "$root/scripts/libraries.sh"
cmake=$1 build=$2 destination=$3

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
for component in runtime python; do
  "$cmake" --install "$build" --prefix "$stage" --component "$component" >/dev/null
done

mkdir -p "$destination"
cp -r "$stage/lib/python3/dist-packages/membroker" "$root/client/python/_membroker_commands.py" \
  "$destination"
cd "$destination/membroker"
mkdir -p bin lib/licenses
cp "$stage"/bin/{membroker,membrokerd} bin/
find "$stage" -name 'libmembroker_*.so' -exec cp -t lib {} +
cp -r "$stage/lib/membroker" lib/
mkdir -p systemd
cp "$root"/systemd/system/* "$root/systemd/membroker.toml" systemd/
mapfile -t installed < <(find "$stage" -type f \( -name '*.so' -o -path "$stage/bin/*" \))
copy_libraries lib "${installed[@]}"

toolchain=$(sed -n 's/^MEMBROKER_TOOLCHAIN:INTERNAL=//p' "$build/CMakeCache.txt")
if [[ -n $toolchain ]]; then
  cp -rT "$toolchain/licenses" lib/licenses
elif command -v dpkg-query >/dev/null; then
  { needed_libraries "${installed[@]}" && printf '%s\n' libnghttp2.a protozero; } |
    awk '{ print "*/" $1 }' |
    { xargs dpkg-query --search 2>/dev/null || true; } | cut -d: -f1 | sort -u |
    while read -r package; do
      [[ ! -f /usr/share/doc/$package/copyright ]] ||
        cp "/usr/share/doc/$package/copyright" "lib/licenses/$package"
    done
fi
relocate lib bin/* _native.*.so lib/*.so*
make_private lib bin/* _native.*.so
