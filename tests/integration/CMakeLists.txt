add_executable(raw_client raw_client_main.cc)
target_compile_options(raw_client PRIVATE -O0)
target_link_libraries(raw_client PRIVATE mb_common PkgConfig::GRPC)

membroker_test(daemon_integration_test LABEL integration
  SOURCES accounting_test.cc backing_test.cc driver_test.cc lifecycle_test.cc operator_test.cc
          ownership_test.cc raw_client.cc
  LIBRARIES mb_proto mb_state mb_test_support
  DEPENDS fake_cuda membrokerd raw_client
  VMM "Accounting.*" "CudaBackend.*" "DaemonSweep.*" "Health.*" "Ownership.*" "Restart.*")
target_sources(daemon_integration_test PRIVATE restart_test.cc)
target_sources(daemon_integration_test PRIVATE fault_sweep_test.cc health_test.cc log_test.cc)
add_dependencies(daemon_integration_test membroker_cli membroker_preload)
