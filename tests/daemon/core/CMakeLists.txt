add_library(mb_fake_node STATIC fake_node.cc)
target_link_libraries(mb_fake_node PUBLIC mb_core mb_state)

add_library(mb_broker_fixture STATIC broker_fixture.cc)
target_compile_options(mb_broker_fixture PRIVATE -O0)
target_link_libraries(mb_broker_fixture PUBLIC mb_fake_node GTest::gtest)

if(NOT ALL_TESTS)
  return()
endif()
membroker_test(core_test
  SOURCES access_test.cc admission_test.cc chunks_test.cc job_test.cc ledger_test.cc peak_test.cc
    plan_test.cc reclaim_test.cc records_test.cc restart_test.cc shared_names_test.cc
    operator_limits_test.cc shared_pressure_test.cc
    shared_restart_test.cc shared_test.cc ../state/persistent_domains_test.cc
  LIBRARIES mb_broker_fixture)
# A program of its own, since it replaces operator new.
membroker_test(pool_test SOURCES pool_test.cc LIBRARIES mb_broker_fixture)
