# The files that a release wrote. `./dev check-upgrade` takes over from a running one.
membroker_test(upgrade_test SOURCES journal_test.cc LIBRARIES mb_broker_fixture mb_test_support)
target_compile_definitions(upgrade_test PRIVATE MB_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

add_test(NAME upgrade.fixtures WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  COMMAND with_stand_in "${PROJECT_SOURCE_DIR}/.deps/python/bin/python" -B -m pytest fixtures_test.py)
set_tests_properties(upgrade.fixtures PROPERTIES LABELS integration TIMEOUT 300
  ENVIRONMENT "MEMBROKER_BUILD_DIR=${PROJECT_BINARY_DIR}")
