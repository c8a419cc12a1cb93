# The toolchain file of the preset `portable`, whose files run on glibc 2.28 and later. It uses only
# what scripts/portable-toolchain.sh installs, and none of the distribution's libraries.

get_filename_component(MEMBROKER_TOOLCHAIN "${CMAKE_CURRENT_LIST_DIR}/../.deps/portable" ABSOLUTE)
set(MEMBROKER_TOOLCHAIN "${MEMBROKER_TOOLCHAIN}" CACHE INTERNAL "")

set(tools "${MEMBROKER_TOOLCHAIN}/bin/${CMAKE_HOST_SYSTEM_PROCESSOR}-conda-linux-gnu")
set(CMAKE_C_COMPILER "${tools}-gcc")
set(CMAKE_CXX_COMPILER "${tools}-g++")
set(CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES "${MEMBROKER_TOOLCHAIN}/include")
set(CMAKE_CXX_FLAGS_INIT "-include \"${CMAKE_CURRENT_LIST_DIR}/glibc_2_28.h\"")
# The programs' libraries are there until the wheel takes them along.
set(CMAKE_EXE_LINKER_FLAGS_INIT "-Wl,--disable-new-dtags,-rpath,${MEMBROKER_TOOLCHAIN}/lib")

set(CMAKE_PREFIX_PATH "${MEMBROKER_TOOLCHAIN}")
set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)
set(ENV{PKG_CONFIG_LIBDIR} "${MEMBROKER_TOOLCHAIN}/lib/pkgconfig")
set(Python_EXECUTABLE "${MEMBROKER_TOOLCHAIN}/bin/python")
