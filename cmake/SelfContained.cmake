# What is loaded into other people's programs must neither bind to their libraries nor displace
# them. So it needs only glibc, has the C++ runtime, Abseil and nghttp2 linked in, and exports only
# what its version script names.

# Distributions compile static archives for programs, not for shared objects. That matters in two
# places. The archives address stderr as a variable of their own, which self_contained.cc provides.
add_library(mb_self_contained OBJECT cmake/self_contained.cc)

# And absl::Cord's profiler has thread-local variables of the wrong model. Status needs Cord only
# for payloads, so a self-contained target must not use those, and links a copy that needs no Cord.
set(absl_status "${PROJECT_BINARY_DIR}/libabsl_status.a")
execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND "${CMAKE_OBJCOPY}" --enable-deterministic-archives
  --wildcard "--weaken-symbol=*4absl*Cord*" "--weaken-symbol=*4absl*cord_internal*"
  "${ABSL_STATUS_ARCHIVE}" "${absl_status}.new")
file(COPY_FILE "${absl_status}.new" "${absl_status}" ONLY_IF_DIFFERENT)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${ABSL_STATUS_ARCHIVE}")
cmake_path(GET ABSL_STATUS_ARCHIVE PARENT_PATH absl_folder)
file(GLOB absl_archives "${absl_folder}/libabsl_*.a")
list(FILTER absl_archives EXCLUDE REGEX "/libabsl_(status\\.a|cord)")
list(PREPEND absl_archives "${absl_status}")

# Abseil as common/ uses it: the archives for a self-contained target, and else the shared libraries
# that gRPC and protobuf use too.
add_library(abseil INTERFACE)
set(is_self_contained "$<BOOL:$<TARGET_PROPERTY:SELF_CONTAINED>>")
target_include_directories(abseil SYSTEM INTERFACE
  "$<TARGET_PROPERTY:absl::status,INTERFACE_INCLUDE_DIRECTORIES>")
list(JOIN absl_archives "," absl_archives)
target_link_libraries(abseil INTERFACE
  "$<${is_self_contained}:$<LINK_GROUP:RESCAN,${absl_archives}>>"
  "$<$<NOT:${is_self_contained}>:absl::status;absl::statusor;absl::strings;absl::str_format>")

function(make_self_contained target version_script)
  cmake_path(ABSOLUTE_PATH version_script)
  set_target_properties(${target} PROPERTIES LINK_DEPENDS "${version_script}")
  target_link_libraries(${target} PRIVATE mb_self_contained)
  # Its threads last as long as the process, so dlclose must leave its code in place.
  target_link_options(${target} PRIVATE "LINKER:--version-script=${version_script}"
    LINKER:--as-needed LINKER:-z,nodelete LINKER:-z,text LINKER:-z,nodynamic-undefined-weak
    LINKER:--wrap=stderr)
  # The sanitizers intercept functions of the shared C++ runtime, with which Abseil's archives cannot
  # be linked into a library.
  if(NOT MEMBROKER_SANITIZE)
    set_target_properties(${target} PROPERTIES SELF_CONTAINED ON)
    target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc)
  endif()
endfunction()
