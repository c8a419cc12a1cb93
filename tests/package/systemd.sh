#!/usr/bin/env bash
# usage: tests/package/systemd.sh BUILD_FOLDER
# Boots Debian 12 in an emulator without a network, and runs guest.sh there under its systemd. In
# namespaces alone, a systemd would have to make cgroups in this machine's hierarchy.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
# shellcheck source=tests/package/root.sh
source "$here/root.sh"
find_package "$@"
[[ $package == *_amd64.deb ]] || fail "the emulated machine is amd64, and $package is not"

make_root_with_package
echo "== a root with systemd and what the package depends on"
in_root_apt install systemd-sysv dbus-user-session libpam-systemd python3-venv
in_root_apt satisfy "$(dpkg-deb --field "$package" Depends)"
offline adduser --quiet --disabled-password --gecos '' ann

# This kernel has NVMe and ext4 built in, so it needs neither modules nor an initrd.
kernel=$(offline apt-cache depends linux-image-cloud-amd64 | awk '/Depends:/ { print $2 }')
in_root_apt --download-only install "$kernel"
image=$(echo "$kept/archives/$kernel"_*.deb)
dpkg-deb --fsys-tarfile "${image##* }" | tar -xO --wildcards './boot/vmlinuz-*' >"$work/kernel"

cp "$here/guest.sh" "$1"/wheel/membroker-*.whl "$root/check"
sed -n '/^python3 -m venv/,/^systemctl enable/p' "$here/../../docs/operating.md" \
  >"$root/check/install-wheel.sh"
cat >"$root/etc/systemd/system/check.service" <<'END'
[Unit]
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
ExecStart=bash /check/guest.sh
StandardOutput=file:/dev/ttyS1
StandardError=inherit
END
mkfs.ext4 -q -d "$root" "$work/disk" 2G >/dev/null

# boot LAST_LINE: the guest's clock counts instructions, so no load here makes it miss a deadline.
boot() {
  timeout 30m qemu-system-x86_64 -nodefaults -no-reboot -display none -m 2G \
    -cpu Nehalem -accel tcg -icount shift=1,sleep=off -serial "file:$work/console" -serial stdio \
    -drive "file=$work/disk,format=raw,if=none,id=disk,cache=unsafe" \
    -device nvme,drive=disk,serial=disk -kernel "$work/kernel" \
    -append "root=/dev/nvme0n1 rw rootwait console=ttyS0 quiet panic=-1 mitigations=off \
      systemd.wants=check.service systemd.mask=serial-getty@ttyS0.service" </dev/null |
    tee "$work/output"
  grep -q "^$1" "$work/output" || fail "the guest failed; its console ends: $(tail "$work/console")"
}

boot "ready to reboot"
boot "all passed"
