#!/usr/bin/env bash
# usage: scripts/package.sh BUILD_FOLDER
# Packs what is built there into BUILD_FOLDER/package/membroker_VERSION_ARCHITECTURE.deb, for the
# distribution that it was built on. `./dev package` installs the tools and builds first.
set -euo pipefail
umask 022

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$(realpath "${1:?name the build folder}")
version=$(sed -n 's/^CMAKE_PROJECT_VERSION:STATIC=//p' "$build/CMakeCache.txt")
changed=${SOURCE_DATE_EPOCH:-$(git -C "$root" log -1 --format=%ct 2>/dev/null || date +%s)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir "$work/membroker"
cp -r "$root/packaging/debian" "$root"/{README.md,CHANGELOG.md,docs} "$work/membroker"
cd "$work/membroker"
cat >debian/changelog <<END
membroker ($version) unstable; urgency=medium

  * Version $version, packed by ./dev package.

 -- $(sed -n 's/^Maintainer: //p' debian/control)  $(date --rfc-email --utc --date "@$changed")
END
if ! MEMBROKER_BUILD_DIR=$build DEB_BUILD_OPTIONS=noautodbgsym \
  dpkg-buildpackage --build=binary --no-sign --no-check-builddeps >"$work/log" 2>&1; then
  cat "$work/log" >&2
  exit 1
fi

rm -rf "$build/package"
mkdir "$build/package"
mv "$work"/membroker_*.deb "$build/package"
echo "$build"/package/*.deb
