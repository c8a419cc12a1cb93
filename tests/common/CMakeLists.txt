membroker_test(common_test
  SOURCES convert_test.cc gpu_nodes_test.cc job_environment_test.cc job_name_test.cc
          ring_test.cc sample_events.cc shared_metadata_test.cc size_test.cc
          socket_test.cc spin_window_test.cc text_test.cc
  LIBRARIES mb_proto mb_test_support)
