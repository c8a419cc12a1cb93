add_executable(default_socket_client default_socket_client.cc)
target_link_libraries(default_socket_client PRIVATE membroker::membroker)

# These only drive the programs, so they run under the sanitizers too.
foreach(name buffers defaults users listeners limits operators)
  add_test(NAME access.${name} WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMAND "${PROJECT_SOURCE_DIR}/.deps/python/bin/python" -B -m pytest -p machine -rs
      ${name}_test.py)
  set_tests_properties(access.${name} PROPERTIES LABELS integration TIMEOUT 300
    ENVIRONMENT "MEMBROKER_TEST_PROGRAMS=${PROJECT_BINARY_DIR}/bin")
endforeach()
