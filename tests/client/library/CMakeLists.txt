add_executable(library_actor actor.cc)
target_link_libraries(library_actor PRIVATE membroker::membroker Threads::Threads)
target_compile_options(library_actor PRIVATE -O0)

add_executable(library_c_client c_client.c)
target_link_libraries(library_c_client PRIVATE membroker::membroker)
target_compile_options(library_c_client PRIVATE -pedantic-errors)
set_target_properties(library_c_client PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)

membroker_test(library_test LABEL integration
  SOURCES ahead_test.cc buffer_test.cc callback_test.cc connection_test.cc fault_sweep_test.cc
    heap_test.cc interrupt_test.cc process_test.cc relay.cc restart_test.cc shared_test.cc
  LIBRARIES membroker::membroker mb_test_gpu
  DEPENDS fake_cuda library_actor library_c_client membroker_cli membrokerd quickstart shared_table
  # On the host backend, only heaps tell the backings apart.
  IPC "*Heap*" "*Shared*" "CudaRestartTest.*" "CudaSweep.StreamsAndGraphs"
    "LimitTest.*" "*ProcessTest.*" "*ReclaimTest.*"
  VMM "*Cuda*" "FourGpus*")
