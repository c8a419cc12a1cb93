#!/usr/bin/env bash
# Runs inside the root that install.sh makes, where it has the default paths to itself.
cd /check || exit

cmake -S consumer -B built --log-level=WARNING
cmake --build built
read -ra flags < <(pkg-config --cflags --libs membroker)
g++ -std=c++20 quickstart.cc "${flags[@]}" -o with-pkg-config

start_daemon() {
  membrokerd --backend host --config /etc/membroker/membroker.toml &
  timeout 60 sh -c 'until membroker status >/dev/null 2>&1; do sleep 0.1; done'
}

start_daemon
built/quickstart
./with-pkg-config
membroker run -- grep -m 1 -o '/usr/lib/.*libmembroker_preload.so' /proc/self/maps

echo "== the system's daemon keeps its domains in /var/lib/membroker"
membroker domain set kept --max 1G
kill "$!"
wait "$!"
rm -r /run/membroker
test -s /var/lib/membroker/broker.sock.state
start_daemon
membroker domain list | grep '^kept .* 1 GiB'
