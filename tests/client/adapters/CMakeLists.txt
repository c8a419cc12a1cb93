membroker_test(adapters_test LABEL integration SOURCES router_test.cc
  LIBRARIES membroker::adapters mb_test_gpu DEPENDS fake_cuda membroker_cli membrokerd IPC "*")

membroker_test(per_thread_test LABEL integration SOURCES per_thread_part.cc per_thread_test.cc
  LIBRARIES membroker::adapters mb_test_gpu DEPENDS membroker_cli membrokerd)
set_source_files_properties(per_thread_part.cc PROPERTIES
  COMPILE_DEFINITIONS CUDA_API_PER_THREAD_DEFAULT_STREAM)

if(TARGET rmm)
  target_sources(adapters_test PRIVATE containers_test.cpp)
  target_link_libraries(adapters_test PRIVATE rmm)
  # The host backend's blocks are host memory, so Thrust's algorithms run on the CPU.
  target_compile_definitions(adapters_test PRIVATE THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP)
endif()
