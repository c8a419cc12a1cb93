# shellcheck shell=bash disable=SC2034  # ./dev reads the lists.
# What membroker needs from outside, and how ./dev installs it. Sourced at the repository's root.

BUILD_PACKAGES=(
  ccache cmake g++ ninja-build pkg-config
  libabsl-dev libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc
  libcli11-dev libcsv-dev libtomlplusplus-dev nlohmann-json3-dev zlib1g-dev
  libcivetweb-dev libnghttp2-dev libprotozero-dev libsystemd-dev prometheus-cpp-dev
  patchelf python3-dev python3-venv # For `pip install .`.
)
TEST_PACKAGES=(
  bubblewrap libgmock-dev libgtest-dev python3-grpcio python3-protobuf systemd tmux
  fish groff-base zsh # For the manuals.
)
DEB_PACKAGES=(debhelper dpkg-dev)
FUZZ_PACKAGES=(clang libclang-rt-dev)
# pyproject.toml names it too.
CUDA_PACKAGE=nvidia-cuda-runtime-cu12==12.4.127
RMM_PACKAGES=(
  librmm-cu13==26.10.0 rapids-logger==0.3.0 nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88
)
# With pytest, for its types.
PYTHON_LINTERS=(mypy==1.13.0 pytest==8.3.4 ruff==0.8.4)
PYTHON_PACKAGING=(scikit-build-core==1.2.1)
PYTHON_TESTING=(grpcio==1.86.1 numpy==2.4.6 pytest==8.3.4)
PYTHON_TORCH=(torch==2.16.0 transformers==5.17.0)
CLUSTER_PACKAGES=(busybox-static containerd iproute2 openssl runc)
# From conda-forge.
KUBERNETES_PACKAGES=(etcd kubernetes-{client,node,server}"=1.34")

# fail MESSAGE [EXIT_CODE]
fail() {
  echo "./dev: $1" >&2
  exit "${2:-1}"
}

# Installs those of the named Debian packages that are missing.
need_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "./dev: there is no apt-get here, so it assumes the equivalents of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "there is no sudo; as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  echo "./dev: installing ${missing[*]}"
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  # One broken source fails the update, although the others may have all that is needed.
  "${apt[@]}" update || echo "./dev: apt-get update reported errors; trying to install anyway" >&2
  "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null ||
    fail "apt-get could not install ${missing[*]}; Debian 12 and 13 have them all"
}

# private_pip ENVIRONMENT ARGUMENT...: runs pip in that virtual environment.
private_pip() {
  if ! "$1/bin/python" -m pip --version >/dev/null 2>&1; then
    need_packages ca-certificates python3-venv
    PATH=/usr/bin:$PATH python3 -m venv --clear "$1"
  fi
  "$1/bin/python" -m pip --quiet --disable-pip-version-check "${@:2}"
}

# need_python_packages ENVIRONMENT NAME==VERSION...: installs those that are missing there.
need_python_packages() {
  local package name missing=()
  for package in "${@:2}"; do
    name=${package%==*}
    compgen -G "$1/lib/*/site-packages/${name//-/_}-${package#*==}.dist-info" >/dev/null ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "./dev: installing ${missing[*]} into $1"
  private_pip "$1" install --no-compile "${missing[@]}" ||
    fail "pip could not install ${missing[*]}"
}

# The folders and the version test match cmake/Dependencies.cmake.
need_cuda_header() {
  local folder
  for folder in "${CUDA_HOME:-}" "${CUDA_PATH:-}" /usr/local/cuda .deps/cuda /usr; do
    if grep -Eqs '^#define CUDA_VERSION (1[2-9]|[2-9][0-9])[0-9]{3}' "$folder/include/cuda.h"; then
      return
    fi
  done
  echo "./dev: no CUDA toolkit 12.0 or later is installed; taking cuda.h from $CUDA_PACKAGE"
  rm -rf .deps/cuda .deps/cuda-package
  private_pip .deps/venv install --no-deps --target .deps/cuda-package "$CUDA_PACKAGE" ||
    fail "pip could not fetch $CUDA_PACKAGE; set CUDA_HOME to a folder with include/cuda.h"
  mkdir .deps/cuda
  mv .deps/cuda-package/nvidia/cuda_runtime/include .deps/cuda/
  rm -rf .deps/cuda-package
}

# Unpacks the package instead of installing it, which would start a server on this machine.
need_prometheus() {
  [[ ! -x .deps/prometheus/usr/bin/promtool ]] || return 0
  command -v apt-get >/dev/null || return 0 # The tests also look on $PATH.
  echo "./dev: unpacking prometheus into .deps/prometheus"
  local package folder=.deps/prometheus-package
  rm -rf "$folder" .deps/prometheus
  mkdir -p "$folder/lists/partial"
  # With package lists of its own, it needs no root, and a machine's stale ones do not matter.
  local apt=(apt-get -qq -o "Dir::State::Lists=$PWD/$folder/lists" -o Dir::Cache::pkgcache=
    -o Dir::Cache::srcpkgcache= -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update 2>/dev/null || true
  # Later releases have promtool in a package of its own.
  (cd "$folder" && { "${apt[@]}" download promtool 2>/dev/null || true; } &&
    "${apt[@]}" download prometheus) ||
    fail "apt-get could not fetch prometheus; Debian 12 and 13 have it"
  for package in "$folder"/*.deb; do dpkg-deb --extract "$package" "$folder/files"; done
  mv "$folder/files" .deps/prometheus
  rm -rf "$folder"
}

# For cmake/Rmm.cmake. Without them the rest still builds.
need_rmm() {
  [[ $(cat .deps/rmm/packages.txt 2>/dev/null) != "${RMM_PACKAGES[*]}" ]] || return 0
  echo "./dev: installing ${RMM_PACKAGES[*]} into .deps/rmm"
  rm -rf .deps/rmm
  if private_pip .deps/venv install --no-deps \
    --only-binary :all: --target .deps/rmm "${RMM_PACKAGES[@]}"; then
    echo "${RMM_PACKAGES[*]}" >.deps/rmm/packages.txt
  else
    echo "./dev: pip could not fetch them, so RMM's tests and benchmarks are left out" >&2
  fi
}

# need_kubernetes FOLDER: puts the programs of a cluster into FOLDER/bin.
need_kubernetes() {
  [[ ! -x $1/bin/kubelet ]] || return 0
  command -v micromamba >/dev/null ||
    fail "install micromamba, or set MEMBROKER_KUBERNETES to a folder whose bin has etcd and Kubernetes"
  echo "./dev: installing ${KUBERNETES_PACKAGES[*]} into $1"
  micromamba create --yes --quiet --prefix "$1" --channel conda-forge "${KUBERNETES_PACKAGES[@]}" ||
    fail "micromamba could not install ${KUBERNETES_PACKAGES[*]}"
}
