# Libraries from the distribution, and the CUDA driver's header.

find_package(Threads REQUIRED)

if(MEMBROKER_TOOLCHAIN)
  add_library(mb_glibc_2_28 STATIC cmake/glibc_2_28.cpp)
  target_link_libraries(mb_glibc_2_28 PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  link_libraries($<BUILD_INTERFACE:mb_glibc_2_28>)
endif()

macro(need_package name package)
  find_package(${name} ${ARGN} QUIET)
  need(${name}_FOUND ${package})
endmacro()

need_package(PkgConfig pkg-config)
need_package(absl libabsl-dev)
need_package(Protobuf libprotobuf-dev)
need_package(CLI11 libcli11-dev)
need_package(nlohmann_json nlohmann-json3-dev)
need_package(tomlplusplus libtomlplusplus-dev)
need_package(ZLIB zlib1g-dev)
need(Protobuf_PROTOC_EXECUTABLE protobuf-compiler)
if(MEMBROKER_PYTHON)
  need_package(Python python3-dev 3.10 COMPONENTS Interpreter Development.Module)
else()
  need_package(Python python3-dev 3.10 COMPONENTS Interpreter)  # For generating code.
endif()

if(PkgConfig_FOUND)
  pkg_check_modules(GRPC QUIET IMPORTED_TARGET grpc++)
endif()
find_library(GRPC_REFLECTION_LIBRARY grpc++_reflection)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin)
find_library(CSV_LIBRARY csv)
find_path(SYSTEMD_HEADER_DIR systemd/sd-daemon.h)  # The library is loaded at run time.
find_path(PROTOZERO_HEADER_DIR protozero/pbf_reader.hpp)
need(PROTOZERO_HEADER_DIR libprotozero-dev)
find_library(NGHTTP2_ARCHIVE libnghttp2.a)
need(NGHTTP2_ARCHIVE libnghttp2-dev)
find_library(ABSL_STATUS_ARCHIVE libabsl_status.a)
need(ABSL_STATUS_ARCHIVE libabsl-dev)
need(CSV_LIBRARY libcsv-dev)
need(SYSTEMD_HEADER_DIR libsystemd-dev)
find_library(PROMETHEUS_LIBRARY prometheus-cpp-core)
need(PROMETHEUS_LIBRARY prometheus-cpp-dev)
find_library(CIVETWEB_LIBRARY civetweb)
need(CIVETWEB_LIBRARY libcivetweb-dev)
need(GRPC_FOUND libgrpc++-dev)
need(GRPC_REFLECTION_LIBRARY libgrpc++-dev)
need(GRPC_CPP_PLUGIN protobuf-compiler-grpc)
fail_if_any_missing()

# Passes over the header of a toolkit before 12.0. Without a newer one, ./dev fills .deps/cuda,
# and pip installs NVIDIA's package.
function(check_cuda_header accepted folder)
  file(STRINGS "${folder}/cuda.h" definition REGEX "^#define CUDA_VERSION ")
  string(REGEX MATCH "[0-9]+" version "${definition}")
  if(NOT version GREATER_EQUAL 12000)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_path(CUDA_HEADER_DIR cuda.h VALIDATOR check_cuda_header
  HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda "${PROJECT_SOURCE_DIR}/.deps/cuda"
  PATH_SUFFIXES include nvidia/cuda_runtime/include REQUIRED)
add_library(cuda_header INTERFACE)
target_include_directories(cuda_header SYSTEM INTERFACE "${CUDA_HEADER_DIR}")
