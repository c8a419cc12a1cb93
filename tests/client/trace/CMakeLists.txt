membroker_test(trace_test SOURCES trace_test.cc LIBRARIES mb_trace mb_trace_writer mb_test_support)
target_compile_definitions(trace_test PRIVATE
  "TRACES=\"${PROJECT_SOURCE_DIR}/tests/bench/traces\"")
