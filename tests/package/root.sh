# shellcheck shell=bash
# A clean Debian 12 root for the package's checks. Each check works on a copy, in namespaces of its
# own. Source this with the build folder as the first argument.

fail() {
  echo "${0##*/}: $1" >&2
  exit 1
}

((EUID == 0)) || fail "this needs root, for debootstrap and chroot"
(($# == 1)) || fail "name the build folder, after \`./dev package\`"
build=$(realpath "$1")
package=$(echo "$build"/package/membroker_*.deb)
[[ -f $package ]] || fail "there is no package in $build/package; run ./dev package"

# The pristine root and the downloaded packages stay here for the next run.
kept=${MEMBROKER_ROOTS:-$build/roots}
mkdir -p "$kept/archives/partial"
work=$(mktemp -d "$kept/work.XXXXXX")
root=$work/root
trap 'rm -rf --one-file-system "$work"' EXIT

make_root() {
  if [[ ! -d $kept/base ]]; then
    echo "== debootstrap"
    unshare --mount --pid --fork debootstrap --variant=minbase bookworm "$work/base" \
      ${MEMBROKER_MIRROR:+"$MEMBROKER_MIRROR"} >"$work/log" || fail "$(tail "$work/log")"
    mv "$work/base" "$kept/base"
  fi
  cp --archive --reflink=auto "$kept/base" "$root"
  cp --dereference /etc/resolv.conf /etc/hosts "$root/etc"
  echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/unsafe-io"
  mkdir "$root/check"
  cp "$package" "$root/check/membroker.deb"
  online apt-get -qq update
}

# enter UNSHARE_OPTION COMMAND...: whatever the command starts ends with it.
enter() {
  # shellcheck disable=SC2016  # For the inner shell.
  unshare "$1" --mount --pid --ipc --fork --kill-child sh -ec '
    mount -t proc proc "$0/proc"
    mount --bind "$1" "$0/var/cache/apt/archives"
    shift
    exec chroot "$0" "$@"' "$root" "$kept/archives" \
    env -i PATH=/usr/sbin:/usr/bin HOME=/root DEBIAN_FRONTEND=noninteractive \
    ${http_proxy:+"http_proxy=$http_proxy"} "${@:2}"
}
online() { enter --uts "$@"; }
offline() { enter --net "$@"; }

# in_root_apt ARGUMENT...: speaks only if it fails.
in_root_apt() {
  online apt-get --yes --no-install-recommends "$@" >"$work/log" 2>&1 || fail "$(tail -30 "$work/log")"
}
