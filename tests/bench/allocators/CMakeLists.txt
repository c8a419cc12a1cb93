add_executable(allocator_bench driver_calls.cc main.cc rows.cc work.cc)
target_link_libraries(allocator_bench PRIVATE membroker::membroker mb_test_gpu mb_trace)
add_dependencies(allocator_bench membrokerd)

function(add_contender source)
  cmake_path(GET source STEM name)
  add_library(${name} MODULE ${source})
  target_link_libraries(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
  add_dependencies(allocator_bench ${name})
endfunction()

add_contender(membroker_contender.cc membroker::membroker)
if(TARGET rmm)
  add_contender(cuda_contender.cc cuda_runtime)
  add_contender(rmm_contender.cpp membroker::adapters rmm)
endif()

add_test(NAME allocator_bench_test COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/bench_test.py")
set_tests_properties(allocator_bench_test PROPERTIES LABELS integration TIMEOUT 180
  ENVIRONMENT "MEMBROKER_BUILD_DIR=${PROJECT_BINARY_DIR}")
