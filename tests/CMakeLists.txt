find_package(GTest REQUIRED)
include(GoogleTest)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")

if(MEMBROKER_SANITIZE)
  string(REGEX REPLACE "^(.).*" "-print-file-name=lib\\1san.so" query "${MEMBROKER_SANITIZE}")
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" ${query} OUTPUT_VARIABLE SANITIZER_RUNTIME
    OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
# ThreadSanitizer gets only the tests of the parts that have threads of their own.
string(COMPARE NOTEQUAL "${MEMBROKER_SANITIZE}" thread ALL_TESTS)
set(HOST "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/host")
configure_file(support/host.sh.in "${HOST}" @ONLY)

# The programs of the tests labelled `unit` or `simulation`, which need no daemon.
add_custom_target(unit_tests)

function(add_test_program name sources libraries depends)
  add_executable(${name} ${sources})
  # Optimising GoogleTest's macros doubles the build time and gains nothing.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${libraries} GTest::gmock GTest::gtest_main)
  if(depends)
    add_dependencies(${name} ${depends})
  endif()
endfunction()

# Registers the tests of `name` that match `filter`. The other arguments are their properties.
function(register_tests name prefix filter)
  if(prefix)
    list(PREPEND prefix TEST_PREFIX)
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 ${prefix}
    TEST_FILTER "${filter}" PROPERTIES TIMEOUT 180 ${ARGN})
endfunction()

# membroker_test(name SOURCES ... [LIBRARIES ...] [DEPENDS targets it runs ...] [LABEL label]
#                [IPC pattern...] [VMM pattern...] [ONE_THREAD pattern...])
# Tests run with the default backing. One that matches an IPC or a VMM pattern runs again, as
# ipc.NAME or vmm.NAME, with daemons of that backing.
# One that matches a ONE_THREAD pattern is left out under ThreadSanitizer.
function(membroker_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL" "SOURCES;LIBRARIES;DEPENDS;IPC;VMM;ONE_THREAD")
  if(NOT arg_LABEL)
    set(arg_LABEL unit)
  endif()
  add_test_program(${name} "${arg_SOURCES}" "${arg_LIBRARIES}" "${arg_DEPENDS}")
  if(arg_LABEL MATCHES "^(unit|simulation)$")
    add_dependencies(unit_tests ${name})
  endif()
  set(left_out "")
  if(NOT ALL_TESTS)
    list(JOIN arg_ONE_THREAD ":" left_out)
  endif()
  register_tests(${name} "" "*-${left_out}" LABELS ${arg_LABEL})
  foreach(keyword IPC VMM)
    if(arg_${keyword} AND ALL_TESTS)
      string(TOLOWER ${keyword} backing)
      list(JOIN arg_${keyword} ":" patterns)
      register_tests(${name} ${backing}. "${patterns}" LABELS ${arg_LABEL}
        ENVIRONMENT MEMBROKER_TEST_BACKING=${backing})
    endif()
  endforeach()
endfunction()

# membroker_gpu_test(name SOURCES ... [LIBRARIES ...] [DEPENDS ...] [REAL_ONLY pattern...]
#                    [AGAIN backing...])
# Registers each test of a GpuTest fixture as gpu.NAME, for a real GPU, and as stand_in.NAME unless
# it matches a REAL_ONLY pattern. For each backing of AGAIN it also registers gpu.BACKING.NAME and
# stand_in.BACKING.NAME. `./dev bundle` packs the program.
function(membroker_gpu_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;DEPENDS;REAL_ONLY;AGAIN")
  add_test_program(${name} "${arg_SOURCES}" "${arg_LIBRARIES};mb_gpu_fixture"
    "${arg_DEPENDS};fake_cuda")
  set_property(GLOBAL APPEND PROPERTY MEMBROKER_GPU_TESTS_auto ${name})
  list(JOIN arg_REAL_ONLY ":" real_only)
  register_tests(${name} gpu. "*" LABELS gpu RESOURCE_LOCK gpu)
  register_tests(${name} stand_in. "*-${real_only}" LABELS stand-in
    ENVIRONMENT MEMBROKER_TEST_GPU=stand-in)
  foreach(backing IN LISTS arg_AGAIN)
    set_property(GLOBAL APPEND PROPERTY MEMBROKER_GPU_TESTS_${backing} ${name})
    register_tests(${name} gpu.${backing}. "*" LABELS gpu RESOURCE_LOCK gpu
      ENVIRONMENT MEMBROKER_TEST_BACKING=${backing})
    register_tests(${name} stand_in.${backing}. "*-${real_only}" LABELS stand-in
      ENVIRONMENT MEMBROKER_TEST_GPU=stand-in
      ENVIRONMENT_MODIFICATION MEMBROKER_TEST_BACKING=set:${backing})
  endforeach()
endfunction()

add_subdirectory(fake_cuda)
add_subdirectory(support)
add_subdirectory(common)
add_subdirectory(daemon/core)
add_subdirectory(daemon/server)
add_subdirectory(client/stream)
add_subdirectory(client/messages)
add_subdirectory(client/connection)
add_subdirectory(client/heap)
add_subdirectory(client/library)
add_subdirectory(client/preload)
add_subdirectory(daemon/kubelet)
add_subdirectory(integration)
add_subdirectory(operating)
add_subdirectory(access)
add_subdirectory(soak)
if(ALL_TESTS)
  add_subdirectory(client/adapters)
  add_subdirectory(client/cli)
  add_subdirectory(client/python)
  add_subdirectory(client/trace)
  add_subdirectory(manuals)
  add_subdirectory(upgrade)
  add_subdirectory(simulation)
  add_subdirectory(fuzz)
  add_subdirectory(gpu)
  add_subdirectory(bench)
endif()
# Its programs are not ours, so they do not load a sanitized build's libraries.
if(NOT MEMBROKER_SANITIZE)
  add_subdirectory(compat)
endif()
