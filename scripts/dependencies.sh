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
  curl fish groff-base zsh # For the manuals.
  fakeroot faketime libjemalloc2 libtcmalloc-minimal4 # For tests/compat.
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
PYTHON_DOCS=(markdown==3.11.5 mkdocs==1.6.1 pymdown-extensions==12.3)
PYTHON_PACKAGING=(scikit-build-core==1.2.1)
PYTHON_AUDITING=(auditwheel==6.8.2)
PYTHON_TESTING=(grpcio==1.86.1 numpy==2.4.6 pytest==8.3.4)
PYTHON_TORCH=(torch==2.16.0 transformers==5.17.0)
CLUSTER_PACKAGES=(busybox-static containerd iproute2 openssl runc)
SLURM_PACKAGES=(iproute2 munge procps slurm-client slurmctld slurmd)
CONTAINER_PACKAGES=(busybox-static docker.io iproute2 podman runc)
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

# private_apt FOLDER PROGRAM ARGUMENT...: runs apt-get or apt-cache in FOLDER, with package lists of
# its own there. So it needs no root, and a machine's stale lists do not matter.
private_apt() (
  mkdir -p "$1/lists/partial" && cd "$1" &&
    "$2" -qq -o "Dir::State::Lists=$PWD/lists" -o Dir::Cache::pkgcache= \
      -o Dir::Cache::srcpkgcache= -o "APT::Sandbox::User=$(id -un)" "${@:3}"
)

# Unpacks the package instead of installing it, which would start a server on this machine.
need_prometheus() {
  [[ ! -x .deps/prometheus/usr/bin/promtool ]] || return 0
  command -v apt-get >/dev/null || return 0 # The tests also look on $PATH.
  echo "./dev: unpacking prometheus into .deps/prometheus"
  local package folder=.deps/prometheus-package
  rm -rf "$folder" .deps/prometheus
  private_apt "$folder" apt-get update 2>/dev/null || true
  # Later releases have promtool in a package of its own.
  private_apt "$folder" apt-get download promtool 2>/dev/null || true
  private_apt "$folder" apt-get download prometheus ||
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

# need_conda_packages ENVIRONMENT PACKAGE...: makes that environment anew from conda-forge, unless it
# was made of just these packages.
need_conda_packages() {
  [[ $(cat "$1/packages.txt" 2>/dev/null) != "${*:2}" ]] || return 0
  command -v micromamba >/dev/null ||
    fail "this needs micromamba, to install packages from conda-forge. It is one file: put it on \
PATH from the releases of the mamba-org/micromamba-releases project, or with \
\`conda install --channel conda-forge micromamba\`"
  need_packages ca-certificates
  echo "./dev: installing ${*:2} into $1"
  rm -rf "$1"
  # Its --quiet would hide its errors too.
  micromamba create --yes --prefix "$(realpath -m "$1")" --channel conda-forge "${@:2}" >/dev/null ||
    fail "micromamba could not install ${*:2}"
  echo "${*:2}" >"$1/packages.txt"
}

# need_kubernetes FOLDER: puts the programs of a cluster into FOLDER/bin.
need_kubernetes() {
  [[ ! -x $1/bin/kubelet ]] || return 0
  [[ $1 -ef .deps/kubernetes || ! -e $1 ]] || fail "$1 has no bin/kubelet; name a folder that has, or a new one"
  need_conda_packages "$1" "${KUBERNETES_PACKAGES[@]}"
}

# What the slow part of tests/compat runs programs in.
need_compat_environments() {
  need_conda_packages .deps/compat/gcc11 python=3.10 lib{gcc,stdcxx}-ng=11.2.0 'numpy<2' pytest
  need_conda_packages .deps/compat/python3.10 python=3.10 numpy=2 pytest
  need_conda_packages .deps/compat/jax python=3.12 grpcio=1.78 jax=0.10 'jaxlib=0.10=cpu*' protobuf
  local glibc
  for glibc in 2.17 2.28 2.34; do
    need_conda_packages ".deps/compat/glibc-$glibc" "sysroot_$(conda_platform)=$glibc"
  done
}

conda_platform() { [[ $(uname -m) == x86_64 ]] && echo linux-64 || echo "linux-$(uname -m)"; }
