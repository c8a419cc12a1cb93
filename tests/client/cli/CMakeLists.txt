membroker_test(cli_test
  SOURCES
    ../library/relay.cc cli_test.cc usage_test.cc admin/status_test.cc buffer/buffer_test.cc
    demo/demo_test.cc doctor/doctor_test.cc events/events_test.cc pattern/pattern_test.cc
    run/job_lifetime_test.cc
    run/own_daemon_test.cc run/run_signals_test.cc run/run_test.cc workloads/hold_test.cc
    workloads/replay_test.cc
  LIBRARIES mb_buffer_pattern mb_test_support
  DEPENDS fake_cuda membroker_cli membroker_preload membrokerd
  LABEL integration IPC "Replay*" "*RoundTripTest*"
  VMM "DemoTest.WithAGpu*" "DoctorTest.AHealthy*" "GpuHoldTest.*")

membroker_test(cli_suspend_test LABEL integration
  SOURCES ../../integration/raw_client.cc admin/suspend_test.cc cli_test.cc
  LIBRARIES mb_proto mb_test_support
  DEPENDS membroker_cli membroker_preload membrokerd raw_client)
