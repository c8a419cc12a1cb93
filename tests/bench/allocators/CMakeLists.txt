add_executable(allocator_bench driver_calls.cc main.cc rows.cc work.cc)
target_link_libraries(allocator_bench PRIVATE membroker::membroker mb_test_gpu mb_trace)
add_dependencies(allocator_bench membrokerd)

function(add_contender name)
  add_library(${name}_contender MODULE ${name}_contender.cc)
  target_link_libraries(${name}_contender PRIVATE ${ARGN})
  set_target_properties(${name}_contender PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
  add_dependencies(allocator_bench ${name}_contender)
endfunction()

add_contender(membroker membroker::membroker)
if(TARGET rmm)
  add_contender(cuda cuda_runtime)
  add_contender(rmm membroker::adapters rmm)
endif()
