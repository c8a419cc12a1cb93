add_library(mb_fake_node STATIC fake_node.cc)
target_link_libraries(mb_fake_node PUBLIC mb_core mb_proto mb_state)

add_library(mb_broker_fixture STATIC broker_fixture.cc)
target_compile_options(mb_broker_fixture PRIVATE -O0)
target_link_libraries(mb_broker_fixture PUBLIC mb_fake_node GTest::gtest)

if(NOT ALL_TESTS)
  return()
endif()
membroker_test(core_test
  SOURCES api/idempotency_cache_test.cc api/timing_test.cc ledger/ledger_test.cc
    model/access_test.cc model/records_test.cc
    reclaim/reclaim_test.cc reclaim/shared_pressure_test.cc
    admission/admission_test.cc admission/chunks_test.cc admission/peak_test.cc
    domains/desired_config_test.cc domains/job_test.cc domains/operator_limits_test.cc
    requests/shared_names_test.cc requests/shared_test.cc status/self_check_test.cc
    batch_test.cc restart_test.cc shared_restart_test.cc ../state/persistent_domains_test.cc
  LIBRARIES mb_broker_fixture)
membroker_test(core_spill_test
  SOURCES admission/queue_margins_test.cc admission/working_sets_test.cc explain/one_line_test.cc
    memory/allotment_limits_test.cc reclaim/spill_test.cc reclaim/turns_test.cc
    requests/suspensions_test.cc
  LIBRARIES mb_broker_fixture)
# A program of its own, since it replaces operator new.
membroker_test(pool_test SOURCES memory/pool_test.cc LIBRARIES mb_broker_fixture)
