# shellcheck shell=bash
# A clean Debian root for the checks of this folder. Each check works on a copy, in namespaces of its
# own.

fail() {
  echo "${0##*/}: $1" >&2
  exit 1
}

((EUID == 0)) || fail "this needs root, for debootstrap and chroot"

# The pristine roots and the downloaded packages stay here for the next run.
kept=$(realpath -m "${MEMBROKER_ROOTS:-$(dirname "${BASH_SOURCE[0]}")/../../.deps/roots}")
mkdir -p "$kept/archives/partial"
work=$(mktemp -d "$kept/work.XXXXXX")
root=$work/root
trap 'rm -rf --one-file-system "$work"' EXIT

# find_package BUILD_FOLDER: sets `package`.
find_package() {
  (($# == 1)) || fail "name the build folder, after \`./dev package\`"
  package=$(realpath "$1"/package/membroker_*.deb)
  [[ -f $package ]] || fail "there is no package in $1/package; run ./dev package"
}

# make_root SUITE
make_root() {
  if [[ ! -d $kept/$1 ]]; then
    echo "== debootstrap"
    unshare --mount --pid --fork debootstrap --variant=minbase "$1" "$work/base" \
      ${MEMBROKER_MIRROR:+"$MEMBROKER_MIRROR"} >"$work/log" || fail "$(tail "$work/log")"
    mv "$work/base" "$kept/$1"
  fi
  cp --archive --reflink=auto "$kept/$1" "$root"
  cp --dereference /etc/resolv.conf /etc/hosts "$root/etc"
  echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/unsafe-io"
  mkdir "$root/check"
}

# A root of this machine's release, which the package was built for, with /check/membroker.deb.
make_root_with_package() {
  make_root "$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)"
  cp "$package" "$root/check/membroker.deb"
  online apt-get -qq update
}

# enter UNSHARE_OPTION COMMAND...: whatever the command starts ends with it. `mounts` has pairs of a
# folder of this machine and its place in the root.
mounts=("$kept/archives" /var/cache/apt/archives)
enter() {
  # shellcheck disable=SC2016  # For the inner shell.
  unshare "$1" --mount --pid --ipc --fork --kill-child sh -ec '
    mount --bind "$0" "$0"
    mount -t proc proc "$0/proc"
    while [ "$1" != -- ]; do
      mkdir -p "$0$2"
      mount --rbind "$1" "$0$2"
      shift 2
    done
    shift
    exec chroot "$0" "$@"' "$root" "${mounts[@]}" -- \
    env -i PATH=/usr/sbin:/usr/bin HOME=/root DEBIAN_FRONTEND=noninteractive \
    ${http_proxy:+"http_proxy=$http_proxy"} "${@:2}"
}
online() { enter --uts "$@"; }
offline() { enter --net "$@"; }

# in_root_apt ARGUMENT...: speaks only if it fails.
in_root_apt() {
  online apt-get --yes --no-install-recommends "$@" >"$work/log" 2>&1 || fail "$(tail -30 "$work/log")"
}
