# shellcheck shell=bash
# Taking programs to another machine, with the shared libraries that they need.

# The other machine's own: glibc must match its loader, and the driver its kernel module.
readonly LEFT_OUT='^(ld-linux.*|lib(c|m|dl|pthread|resolv|rt|gcc_s|cuda|nvidia-.*)\.so.*)$'
# So is the distribution's C++ runtime, since a build with it is for machines that are as new.
readonly SYSTEM_RUNTIME='^(/usr)?/lib.*/libstdc\+\+'

# needed_libraries FILE...: prints the name and the path of each library to take along.
needed_libraries() {
  local name path
  ldd "$@" | awk '$2 == "=>" { print $1, $3 }' | sort -u | while read -r name path; do
    if [[ ! -f $path ]]; then
      echo "the library $name is missing on this machine" >&2
      exit 1
    fi
    [[ $name =~ $LEFT_OUT || $path =~ $SYSTEM_RUNTIME ]] || echo "$name $path"
  done
}

# copy_libraries FOLDER FILE...
copy_libraries() {
  local name path
  needed_libraries "${@:2}" | while read -r name path; do
    cp --dereference "$path" "$1/$name"
  done
}

# relocate FOLDER FILE...: strips the files, and has them look for libraries in FOLDER.
relocate() {
  local file
  for file in "${@:2}"; do
    strip "$file"
    patchelf --remove-rpath "$file"
    # Unlike a RUNPATH, this wins over another installation on LD_LIBRARY_PATH.
    patchelf --force-rpath --set-rpath \
      "\$ORIGIN/$(realpath --relative-to="$(dirname "$file")" "$1")" "$file"
  done
}

# make_private FOLDER FILE...: renames others' libraries in FOLDER, there and in the files. A
# process loads one library of each name, so under their own names our OpenSSL and zlib would stand
# in for the machine's in whatever it loads later, such as the driver.
make_private() {
  local file name private renames=()
  [[ ! -f $1/libstdc++.so.6 ]] ||
    python3 "$(dirname "${BASH_SOURCE[0]}")/rename_runtime_versions.py" "$1"/*.so* "${@:2}"
  for file in "$1"/*.so*; do
    name=${file##*/}
    [[ $name != libmembroker* ]] || continue
    private=libmembroker-${name#lib}
    mv "$file" "$1/$private"
    patchelf --set-soname "$private" "$1/$private"
    renames+=(--replace-needed "$name" "$private")
  done
  for file in "$1"/*.so* "${@:2}"; do
    patchelf "${renames[@]}" "$file"
  done
}
