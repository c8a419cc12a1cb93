# shellcheck shell=bash
# The compiler and the libraries of the portable build, whose files run on glibc 2.28 and later.
# ./dev sources this after dependencies.sh. cmake/PortableToolchain.cmake uses the result.

readonly TOOLCHAIN=.deps/portable

# The versions are Debian 12's where conda-forge has them.
TOOLCHAIN_PACKAGES=(
  "gxx_impl_$(conda_platform)=12" "sysroot_$(conda_platform)=2.28" python=3.10
  cli11=2.3 libabseil-static=20220623 libgrpc=1.51 libnghttp2-static nlohmann_json=3
  prometheus-cpp=1 tomlplusplus=3.3 zlib
)
# Those that end up in the wheel, in whole or in part.
SHIPPED_PACKAGES=(
  c-ares cli11 libabseil libgrpc libnghttp2 libprotobuf libzlib nlohmann_json openssl
  prometheus-cpp re2 tomlplusplus
)

# fetch_debian_sources FOLDER PACKAGE...: unpacks the sources of those binary packages there, from
# where this machine gets the packages. That needs no deb-src line in the machine's own settings.
fetch_debian_sources() {
  local folder=$1
  shift
  private_apt "$folder" apt-get update 2>/dev/null || true
  private_apt "$folder" apt-cache madison "$@" |
    awk -F '|' '{ split($3, at, " "); sub("/", " ", at[2]); print "deb-src", at[1], at[2] }' |
    sort -u >"$folder/sources.list"
  local lists=(-o "Dir::Etc::SourceList=$PWD/$folder/sources.list" -o Dir::Etc::SourceParts=-)
  private_apt "$folder" apt-get "${lists[@]}" update &&
    private_apt "$folder" apt-get "${lists[@]}" source "$@" >/dev/null
}

# Adds what conda-forge lacks from Debian: two sets of headers, and two libraries of one C file each.
add_debian_libraries() {
  command -v apt-get >/dev/null ||
    fail "the portable build takes four libraries from Debian, so run it there or in its container"
  need_packages dpkg-dev libprotozero-dev libsystemd-dev
  echo "./dev: building CivetWeb and libcsv into $TOOLCHAIN"
  local sources=$TOOLCHAIN/debian
  rm -rf "$sources"
  fetch_debian_sources "$sources" libcivetweb-dev libcsv-dev ||
    fail "apt-get could not fetch the sources of libcivetweb-dev and libcsv-dev"
  local civetweb=("$sources"/civetweb-*/) csv=("$sources"/libcsv-*/)
  local compile=("$TOOLCHAIN/bin/$(uname -m)-conda-linux-gnu-gcc" -O2 -fPIC -shared -w)

  "${compile[@]}" -DNDEBUG -DNO_CGI -DNO_SSL -DUSE_IPV6 -I"${civetweb[0]}/include" -pthread \
    "${civetweb[0]}/src/civetweb.c" -Wl,-soname,libcivetweb.so -o "$TOOLCHAIN/lib/libcivetweb.so"
  "${compile[@]}" -I"${csv[0]}" "${csv[0]}/libcsv.c" -Wl,-soname,libcsv.so \
    -o "$TOOLCHAIN/lib/libcsv.so"
  cp -r "${civetweb[0]}/include/civetweb.h" "${csv[0]}/csv.h" /usr/include/{protozero,systemd} \
    "$TOOLCHAIN/include"

  cp "${civetweb[0]}/LICENSE.md" "$TOOLCHAIN/licenses/civetweb"
  cp "${csv[0]}/COPYING.LESSER" "$TOOLCHAIN/licenses/libcsv"
  cp /usr/share/doc/libprotozero-dev/copyright "$TOOLCHAIN/licenses/protozero"
  rm -rf "$sources"
}

# micromamba leaves a package's licence where it unpacked the package.
copy_conda_licenses() {
  local package unpacked
  for package in "${SHIPPED_PACKAGES[@]}"; do
    unpacked=$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' \
      "$TOOLCHAIN/conda-meta/$package"-[0-9]*.json)
    cp -rT "$unpacked/info/licenses" "$TOOLCHAIN/licenses/$package"
  done
  cp -r "$TOOLCHAIN"/share/licenses/libstdc++ "$TOOLCHAIN/licenses"
}

need_portable_toolchain() {
  need_packages binutils ccache cmake ninja-build patchelf pkg-config
  need_conda_packages "$TOOLCHAIN" "${TOOLCHAIN_PACKAGES[@]}"
  [[ ! -f $TOOLCHAIN/complete ]] || return 0
  mkdir -p "$TOOLCHAIN/licenses"
  copy_conda_licenses
  add_debian_libraries
  touch "$TOOLCHAIN/complete"
}
