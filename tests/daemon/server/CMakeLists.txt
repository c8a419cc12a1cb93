membroker_test(server_test SOURCES config_test.cc watching_test.cc
  LIBRARIES mb_server_base mb_test_support)
target_sources(server_test PRIVATE ../state/journal_test.cc)
target_sources(server_test PRIVATE ../state/stored_state_test.cc)
target_sources(server_test PRIVATE metrics_test.cc)
target_link_libraries(server_test PRIVATE mb_broker_fixture mb_metrics)
