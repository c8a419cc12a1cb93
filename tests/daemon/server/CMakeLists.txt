membroker_test(server_test
  SOURCES config/config_test.cc metrics/metrics_test.cc peers/process_table_test.cc
    ../device/worker_test.cc ../state/journal_test.cc ../state/stored_state_test.cc
  LIBRARIES mb_broker_fixture mb_metrics mb_server_base mb_test_support)
