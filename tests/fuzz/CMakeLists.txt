# Each target is the program fuzz_NAME. With MEMBROKER_FUZZ that is libFuzzer's. Otherwise it is a
# test that replays inputs/NAME, which holds seeds and what fuzzing has found.
if(MEMBROKER_FUZZ)
  add_library(mb_fuzz_main OBJECT entry.cc)
  target_link_options(mb_fuzz_main PUBLIC -fsanitize=fuzzer)
else()
  add_library(mb_fuzz_main OBJECT replay.cc)
  # Only so that the linters see it.
  add_library(mb_fuzz_entry OBJECT entry.cc)
  target_link_libraries(mb_fuzz_entry PRIVATE mb_common)
endif()
target_link_libraries(mb_fuzz_main PUBLIC mb_common)

function(fuzz_target name)
  add_executable(fuzz_${name} ${name}.cc)
  target_link_libraries(fuzz_${name} PRIVATE mb_fuzz_main ${ARGN})
  if(NOT MEMBROKER_FUZZ)
    target_compile_options(fuzz_${name} PRIVATE -O0)
    add_test(NAME fuzz.${name} COMMAND fuzz_${name} "${CMAKE_CURRENT_SOURCE_DIR}/inputs/${name}")
    set_tests_properties(fuzz.${name} PROPERTIES LABELS unit TIMEOUT 180)
  endif()
endfunction()

fuzz_target(sizes)
fuzz_target(configuration mb_server_base)
fuzz_target(trace mb_trace)
fuzz_target(ring mb_test_support)
fuzz_target(requests mb_fake_node)
fuzz_target(journal mb_fake_node)
