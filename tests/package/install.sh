#!/usr/bin/env bash
# usage: tests/package/install.sh BUILD_FOLDER
# Runs lintian on the package, installs it in a clean root, and uses it there as a newcomer would.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
# shellcheck source=tests/package/root.sh
source "$here/root.sh"

echo "== lintian"
lintian --allow-root --fail-on error "$package"

make_root
echo "== install"
in_root_apt install /check/membroker.deb
offline membrokerd --config /etc/membroker/membroker.toml --check
for program in "$root"/usr/bin/membroker*; do
  offline "${program#"$root"}" --version
done

echo "== demo"
offline membroker demo

echo "== an outside project, with CMake and with pkg-config"
in_root_apt install cmake g++ make pkgconf
cp -r "$here/consumer" "$here/../../examples/quickstart.cc" "$root/check"
offline bash -euo pipefail /check/consumer/use.sh

echo "== purge"
in_root_apt purge membroker
left=$(find "$root"/{etc,run,usr,var/lib} -name '*membroker*')
[[ -z $left ]] || fail "purging left $left"
echo "the package passed"
