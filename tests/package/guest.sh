#!/usr/bin/env bash
# Runs as root in the machine that systemd.sh emulates, once for each of its two boots. It has no
# GPU, so the daemon uses the host backend.
set -euo pipefail
[[ -f /check/membroker.deb ]] || exit 2
cd /check
config=/etc/membroker/membroker.toml
overrides=/etc/systemd/system/membroker.service.d
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"; journalctl -n 40 --no-pager -u "membroker*"' ERR
set -E

eventually() {
  local deadline=$((SECONDS + 180))
  until "$@"; do
    ((SECONDS < deadline)) || return 1
    sleep 0.5
  done
}
property() { systemctl show --value --property "$1" membroker.service; }
has() { [[ $(property "$1") == "$2" ]]; }
logged() { [[ $(journalctl --boot --unit membroker.service --output cat) == *"$1"* ]]; }
# `eventually` runs it.
# shellcheck disable=SC2317
replaced() { has ActiveState active && ! has MainPID "$1"; }
shows() { [[ $(membroker "${@:2}") =~ $1 ]]; }

# serves PATH TEXT: the root has no HTTP client, so bash is one.
serves() {
  local reply
  {
    printf 'GET %s HTTP/1.0\r\n\r\n' "$1" >&3
    IFS= read -r -d '' -t 30 reply <&3 || true
  } 3<>/dev/tcp/127.0.0.1/9464 || return 1
  [[ $reply == HTTP/1.?" 200 "*"$2"* ]]
}

# Starts a job of ann's, and leaves its pid in $job.
start_job() {
  setpriv --reuid ann --regid ann --clear-groups membroker hold --domain serving --size 4M >job.out &
  job=$!
  eventually grep -q ^held job.out
}

nothing_was_lost() {
  kill -0 "$job"
  shows '"held_bytes": 6291456' status --json
  rm -f copy
  membroker buffer get table copy
  cmp table copy
  eventually serves /metrics 'membroker_device_healthy{device="0"} 1'
}

without_the_driver() {
  echo "== $(systemctl --version | sed -n 1p)"
  echo "== installing without a driver enables the service, which keeps trying"
  dpkg --install membroker.deb >/dev/null 2>&1
  systemctl is-enabled membroker.service membroker.socket
  systemd-analyze verify --man=no membroker.service
  systemd-analyze security membroker.service | tail -1
  eventually logged "the NVIDIA driver cannot be loaded"
  eventually logged "restart counter is at 2"

  echo "== it starts by itself once there is a driver, and may open its devices"
  # Stand-ins: the daemon's start opens a device node, as libcuda would. The kernel's log device
  # plays that part, under a list of devices that calls it NVIDIA's.
  sed -i -E 's/^#(backend) /\1 /' "$config"
  mkdir "$overrides"
  printf '%s\n' '[Service]' ExecStart= \
    "ExecStart=sh -c 'true >/dev/nvidia-uvm && exec membrokerd --config $config'" \
    >"$overrides/driver.conf"
  systemctl daemon-reload
  systemctl restart membroker.service 2>/dev/null || true
  printf '#!/bin/sh\nmknod -m 666 /dev/nvidia-uvm c 1 11\n' >/usr/bin/nvidia-modprobe
  chmod +x /usr/bin/nvidia-modprobe
  eventually logged "/dev/nvidia-uvm: Operation not permitted"
  sed 's/^  1 mem$/  1 nvidia-uvm/' /proc/devices >devices
  mount --bind devices /proc/devices
  eventually has ActiveState active
  umount /proc/devices
  touch /dev/nvidia0
  rm "$overrides/driver.conf"
  systemctl daemon-reload
}

in_service() {
  echo "== readiness, as its own user with one capability"
  systemctl restart membroker.service
  [[ $(systemctl show --value --property ConditionResult membroker-driver.service) == no ]]
  has StatusText "Serving /run/membroker/broker.sock"
  [[ $(stat -c %U "/proc/$(property MainPID)") == membroker ]]
  grep -x $'CapEff:\t0000000000000020' "/proc/$(property MainPID)/status"

  echo "== socket activation"
  systemctl stop membroker.service 2>/dev/null
  has ActiveState inactive
  eventually membroker status >/dev/null
  eventually has ActiveState active

  echo "== reload"
  printf '[[domain]]\nname = "serving"\nmax = "1G"\n' >>"$config"
  systemctl reload membroker.service
  eventually shows 'serving .* 1 GiB' domain list
  echo 'min = "2G"' >>"$config"
  if systemctl reload membroker.service 2>/dev/null; then false; fi
  sed -i '$d' "$config"
  has ActiveState active
  sed -i 's/^\[daemon\]$/&\ndriver_timeout = "7s"/' "$config"
  if systemctl reload membroker.service 2>/dev/null; then false; fi
  eventually logged "driver_timeout in [daemon] cannot change"
  sed -i '/^driver_timeout/d' "$config"
  has ActiveState active

  echo "== a reload opens the metrics port, inside the sandbox"
  if serves /healthz ok 2>/dev/null; then false; fi
  sed -i 's/^#metrics /metrics /' "$config"
  systemctl reload membroker.service
  eventually serves /healthz ok
  serves /metrics 'membroker_domain_max_bytes{device="0",domain="serving"}'

  echo "== it sees another user's job, and evicts it"
  start_job
  shows 'membroker hold --domain serving' status --json
  membroker evict "$job"
  wait "$job"
}

under_a_job() {
  local pid
  start_job
  head -c 1M /dev/urandom >table
  membroker buffer put table table --domain serving
  eventually has NFileDescriptorStore 1

  echo "== SIGKILL: the job goes on, and the descriptor store keeps a buffer that nobody has open"
  pid=$(property MainPID)
  kill -KILL "$pid"
  eventually replaced "$pid"
  nothing_was_lost

  echo "== the watchdog restarts a daemon that is stuck"
  pid=$(property MainPID)
  kill -STOP "$pid"
  eventually replaced "$pid"
  logged "Watchdog timeout"
  nothing_was_lost

  echo "== an upgrade restarts the daemon under the job, and keeps the edited configuration"
  pid=$(property MainPID)
  dpkg --install membroker.deb >/dev/null
  replaced "$pid"
  nothing_was_lost
  grep -q '^name = "serving"' "$config"
  kill "$job"
  wait "$job"
  membroker buffer rm table
  eventually has NFileDescriptorStore 0
}

on_another_socket() {
  echo "== the socket moves as the manual says"
  local moved=/etc/systemd/system/membroker.socket.d
  membroker domain set stays --max 1G
  systemctl stop membroker.socket membroker.service
  mkdir "$moved"
  printf '%s\n' '[Socket]' ListenStream= ListenStream=/run/gpu/broker.sock \
    ListenSequentialPacket=/run/gpu/broker.sock.fd >"$moved/moved.conf"
  printf '%s\n' '[Service]' RuntimeDirectory=gpu >"$overrides/moved.conf"
  systemctl daemon-reload
  systemctl start membroker.service
  MEMBROKER_SOCKET=/run/gpu/broker.sock shows 'stays .* 1 GiB' domain list
  systemctl stop membroker.socket membroker.service
  rm -r "$moved" "$overrides/moved.conf"
  systemctl daemon-reload
}

for_one_user() {
  echo "== the user unit, which clients find once the system's is off"
  local ann=(setpriv --reuid ann --regid ann --clear-groups env HOME=/home/ann
    "XDG_RUNTIME_DIR=/run/user/$(id -u ann)")
  "${ann[@]}" mkdir -p /home/ann/.config/membroker
  printf '[daemon]\nbackend = "host"\n' | "${ann[@]}" tee /home/ann/.config/membroker/membroker.toml >/dev/null
  systemctl start systemd-logind.service "user@$(id -u ann).service"
  systemctl disable --now membroker.socket membroker.service
  rm -r /run/membroker
  "${ann[@]}" systemctl --user start membroker.service
  "${ann[@]}" membroker domain set mine
  "${ann[@]}" systemctl --user reload membroker.service
  grep '^domain mine' /home/ann/.local/state/membroker/broker.sock.state
  "${ann[@]}" systemctl --user stop membroker.service
  systemctl enable --now membroker.socket membroker.service
}

from_the_wheel() {
  echo "== the manual's steps install the wheel as the same service"
  userdel membroker
  groupdel --force membroker 2>/dev/null || true
  # The last step starts the daemon, which has no GPU here.
  sed '$d' install-wheel.sh | bash -e
  sed -i -E 's/^#(backend) /\1 /' "$config"
  tail -n 1 install-wheel.sh | bash -e
  hash -r
  membroker domain set team --max 8M --groups ann --as-default
  [[ $(runuser -u ann -- membroker run -- printenv MEMBROKER_DOMAIN) == team/* ]]
}

if [[ ! -f rebooted ]]; then
  without_the_driver
  in_service
  under_a_job
  on_another_socket
  for_one_user
  membroker domain set kept --max 2G
  touch rebooted
  echo "ready to reboot"
else
  echo "== after a reboot the service runs, with the stored domain and its metrics"
  has ActiveState active
  eventually serves /metrics 'domain="kept"'
  shows 'kept .* 2 GiB' domain list
  echo "== purging stops it"
  dpkg --purge membroker >/dev/null
  has ActiveState inactive
  [[ ! -e /run/membroker && ! -e /var/lib/membroker ]]
  from_the_wheel
  echo "all passed"
fi
