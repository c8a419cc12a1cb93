#!/usr/bin/env bash
# usage: wheel_test.sh BUILD_FOLDER ENVIRONMENT
# Packs the wheel, installs it in the new virtual environment ENVIRONMENT, and uses it from there.
# It needs a GPU or the stand-in driver. ENVIRONMENT/packages then has the package alone.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)
environment=$2
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT

wheel=$("$root/scripts/wheel.sh" "$1" "$scratch")
pip=("$root/.deps/python/bin/python" -m pip --python "$environment/bin/python")
"$root/.deps/python/bin/python" -m venv --clear --without-pip "$environment"
unset PYTHONPATH
"${pip[@]}" install --quiet --disable-pip-version-check --no-index "$wheel"
ln -s "$environment"/lib/python3*/site-packages "$environment/packages"
# docs/operating.md installs these.
ls "$environment"/packages/membroker/systemd/membroker{.toml,.socket,.service,-driver.service} >/dev/null

cd "$scratch"
export PATH=$environment/bin:/usr/bin:/bin MEMBROKER_SOCKET=$scratch/broker.sock
CUDA_VISIBLE_DEVICES='' membroker demo | tail -n 1

membrokerd &
timeout 60 sh -c 'until membroker status >/dev/null 2>&1; do sleep 0.05; done'

# Python ignores SIGPIPE and sets LC_CTYPE, and must pass on neither.
plain=(env -u LANG -u LC_ALL -u LC_CTYPE --default-signal)
# shellcheck disable=SC2016  # The inner shell expands it.
inherited=(sh -c 'echo "${LC_CTYPE:-}"; grep SigIgn /proc/self/status')
diff <("${plain[@]}" "${inherited[@]}") <("${plain[@]}" membroker run --quiet -- "${inherited[@]}")

membroker run --quiet --max 64MiB -- python - <<'END'
import ctypes, importlib.metadata, os, re, sys
import membroker

assert importlib.metadata.version("membroker") == membroker.__version__
assert os.path.exists(os.path.join(os.path.dirname(membroker.__file__), "py.typed"))

# The shim and its agent charge the driver's allocations to the job, as the module does its own.
driver, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert driver.cuCtxPushCurrent_v2(context) == 0
with membroker.connect().allocate("40MiB"):
    assert driver.cuMemAlloc_v2(ctypes.byref(address), 40 << 20) == 2
assert driver.cuMemAlloc_v2(ctypes.byref(address), 40 << 20) == 0
assert membroker.status().devices[0].domain(os.environ["MEMBROKER_DOMAIN"]).held_bytes >= 40 << 20

maps = open("/proc/self/maps").read()
mapped = set(re.findall(r"/\S*(?:membroker|grpc|protobuf)[^/\s]*$", maps, re.MULTILINE))
assert any("agent" in path for path in mapped) and not any("libgrpc" in path for path in mapped)
assert all(path.startswith(os.path.realpath(sys.prefix)) for path in mapped), mapped
END

# `replay` finds the Python of its own environment, although that is not on PATH.
python -c 'import pickle, sys
entry = {"action": "alloc", "addr": 512, "size": 1234, "stream": 0}
pickle.dump({"segments": [], "device_traces": [[entry]]}, sys.stdout.buffer)' >snapshot.pickle
env PATH=/nowhere "$environment/bin/membroker" replay snapshot.pickle --json |
  grep -F '"peak_live_bytes": 1234,'

package=$environment/packages/membroker
outside=$(LD_LIBRARY_PATH='' ldd "$package"/bin/* "$package"/*.so "$package"/lib/*.so* |
  awk -v own="$environment" '$2 == "=>" && index($3, own) != 1 { print $1 }' | sort -u |
  grep -Ev '^lib(c|m|stdc\+\+|gcc_s)\.so' || true)
if [[ -n $outside ]]; then
  echo "the wheel needs libraries that it lacks: $outside" >&2
  exit 1
fi
echo "the wheel takes $(du -h "$wheel" | cut -f1), and works"
