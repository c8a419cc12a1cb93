#!/usr/bin/env bash
# usage: tests/package/fresh.sh SUITE [COMMAND...]
# Runs the README's `./dev demo` and `./dev test`, or each given command of ./dev, on a copy of the
# checkout in a Debian root that has nothing installed.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
# shellcheck source=tests/package/root.sh
source "$here/root.sh"

commands=("${@:2}")
((${#commands[@]} > 0)) || commands=(demo test)

make_root "$1"
(cd "$here/../.." && git ls-files -z --cached --others --exclude-standard |
  tar --create --null --files-from - --ignore-failed-read) | tar --extract --directory "$root/check"

# pip in the root trusts the certificates that this machine does, in case it is behind a proxy.
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/host-certificates.crt"
mkdir -p "$kept/ccache"
mounts+=("$kept/ccache" /root/.cache/ccache /dev /dev /sys /sys)

for command in "${commands[@]}"; do
  echo "== ./dev $command"
  read -ra words <<<"$command"
  online env --chdir /check PIP_CERT=/etc/host-certificates.crt ./dev "${words[@]}"
done
echo "Debian $(cat "$root/etc/debian_version") passed"
