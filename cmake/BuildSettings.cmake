# Compiler and layout settings that every target shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE_PROGRAM}")
endif()

# Most of a file's compile time goes into headers, so several files of a target compile as one unit.
# Names in anonymous namespaces must therefore be unique within their target.
option(CMAKE_UNITY_BUILD "Compile several files as one unit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 8)
add_compile_options(-ffunction-sections "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=")
add_link_options(LINKER:--gc-sections)

# Options are passed as designated initialisers that leave most fields at their defaults.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
include_directories("${PROJECT_SOURCE_DIR}")

# GCC 12 reports overlapping copies inside std::string that cannot happen (GCC bug 105329), and takes
# the files of a unit for headers when they use their anonymous namespace.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wno-restrict $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
endif()

set(MEMBROKER_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")
if(MEMBROKER_SANITIZE)
  add_compile_options(-fsanitize=${MEMBROKER_SANITIZE} -fno-sanitize-recover=all
    -fno-omit-frame-pointer -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${MEMBROKER_SANITIZE})
  # The tables behind UBSan's messages would take most of each process's start-up. ASan reports a
  # trap with its stack.
  if(MEMBROKER_SANITIZE MATCHES undefined AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    add_compile_options(-fsanitize-undefined-trap-on-error)
    add_link_options(-fsanitize-undefined-trap-on-error)
  endif()
endif()

option(MEMBROKER_FUZZ "Build the fuzz targets for libFuzzer, which needs Clang" OFF)
if(MEMBROKER_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
