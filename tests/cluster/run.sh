#!/usr/bin/env bash
# usage: tests/cluster/run.sh BUILD_FOLDER [PYTEST_OPTION...]
# Runs this folder's tests as root, with etcd, Kubernetes and containerd from PATH. They get
# namespaces of their own, with no network but loopback. The machine's files, cgroups and kernel
# settings are read-only there, and every process ends with this one.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

if [[ $1 != --inside ]] || (($$ != 1)); then
  exec unshare --net --mount --uts --ipc --pid --kill-child --mount-proc "$here/run.sh" --inside \
    "$(realpath "$1")" "${@:2}"
fi
shift

findmnt --list --noheadings --output TARGET | sort -u | while read -r target; do
  [[ $target == /proc ]] || ! mountpoint --quiet "$target" || mount -o remount,bind,ro "$target"
done
mount --bind -o ro /proc/sys /proc/sys
for folder in /run /var/lib /var/log; do
  mount -t tmpfs -o mode=755 tmpfs "$folder"
done
mkdir -p /run/tmp /run/overlay/{upper,work}
# The checkout may be in there.
mount -t overlay -o lowerdir=/tmp,upperdir=/run/overlay/upper,workdir=/run/overlay/work overlay /tmp

# The kubelet sets these, so it gets plain files in their place.
for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
  cat "/proc/sys/$setting" >"/run/tmp/${setting##*/}"
  mount --bind "/run/tmp/${setting##*/}" "/proc/sys/$setting"
done
mount --make-rshared /

# Kubernetes takes no address of 127.0.0.0/8 for a node.
ip link set lo up
ip address add 192.0.2.1/32 dev lo
hostname worker

cd "$here"
# This shell stays, to reap the orphans of the namespace.
env -i PATH="$PATH" HOME=/run/tmp TMPDIR=/run/tmp MEMBROKER_BUILD_DIR="$1" \
  PYTHONPATH="$here/../daemon/kubelet" "$1/tests/bin/with_stand_in" --gpus 2 \
  "$here/../../.deps/python/bin/python" -B -m pytest --verbose --exitfirst "${@:2}" &
wait $!
