membroker_test(cli_test
  SOURCES
    ../library/relay.cc buffer_test.cc cli_test.cc demo_test.cc doctor_test.cc events_test.cc
    hold_test.cc own_daemon_test.cc pattern_test.cc replay_test.cc run_signals_test.cc run_test.cc
    status_test.cc usage_test.cc
  LIBRARIES mb_buffer_pattern mb_test_support
  DEPENDS fake_cuda membroker_cli membroker_preload membrokerd
  LABEL integration IPC "Replay*" "*RoundTripTest*"
  VMM "DemoTest.WithAGpu*" "DoctorTest.AHealthy*" "GpuHoldTest.*")
