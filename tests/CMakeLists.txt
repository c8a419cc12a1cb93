find_package(GTest REQUIRED)
include(GoogleTest)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")

function(add_test_program name sources libraries depends)
  add_executable(${name} ${sources})
  # Optimising GoogleTest's macros doubles the build time and gains nothing.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${libraries} GTest::gmock GTest::gtest_main)
  if(depends)
    add_dependencies(${name} ${depends})
  endif()
endfunction()

# membroker_test(name SOURCES ... [LIBRARIES ...] [DEPENDS targets it runs ...] [LABEL label])
function(membroker_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL" "SOURCES;LIBRARIES;DEPENDS")
  if(NOT arg_LABEL)
    set(arg_LABEL unit)
  endif()
  add_test_program(${name} "${arg_SOURCES}" "${arg_LIBRARIES}" "${arg_DEPENDS}")
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES LABELS ${arg_LABEL} TIMEOUT 180)
endfunction()

# membroker_gpu_test(name SOURCES ... [LIBRARIES ...] [DEPENDS ...] [REAL_ONLY pattern...])
# Registers each test of a GpuTest fixture twice: as gpu.NAME, for a real GPU, and as stand_in.NAME
# unless it matches a REAL_ONLY pattern. `./dev bundle` packs the program.
function(membroker_gpu_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;DEPENDS;REAL_ONLY")
  add_test_program(${name} "${arg_SOURCES}" "${arg_LIBRARIES};mb_gpu_fixture"
    "${arg_DEPENDS};fake_cuda")
  set_property(GLOBAL APPEND PROPERTY MEMBROKER_GPU_TESTS ${name})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 TEST_PREFIX gpu.
    PROPERTIES LABELS gpu TIMEOUT 180 RESOURCE_LOCK gpu)
  list(JOIN arg_REAL_ONLY ":" real_only)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 TEST_PREFIX stand_in.
    TEST_FILTER "*-${real_only}"
    PROPERTIES LABELS stand-in TIMEOUT 180 ENVIRONMENT MEMBROKER_TEST_GPU=stand-in)
endfunction()

add_subdirectory(fake_cuda)
add_subdirectory(support)
add_subdirectory(common)
add_subdirectory(daemon/core)
add_subdirectory(daemon/server)
add_subdirectory(client/stream)
add_subdirectory(client/trace)
add_subdirectory(client/heap)
add_subdirectory(client/library)
add_subdirectory(client/adapters)
add_subdirectory(client/cli)
add_subdirectory(client/preload)
add_subdirectory(integration)
add_subdirectory(simulation)
add_subdirectory(gpu)
add_subdirectory(bench)
