# A stand-in for NVIDIA's libraries, over host memory. tests/support/fake_cuda.h steers it.
# A test that uses it depends on the target fake_cuda.

# The state that the libraries share with each other and with the tests.
add_library(mb_fake_machine STATIC entry.cc machine.cc machine_faults.cc machine_hardware.cc)
target_link_libraries(mb_fake_machine PUBLIC Threads::Threads)

if(ALL_TESTS)
  membroker_test(fake_cuda_test SOURCES controls_test.cc LIBRARIES mb_test_gpu
    DEPENDS fake_cuda gpu_client)
endif()

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
# Streams' threads may outlive a dlclose.
add_link_options(LINKER:-z,nodelete LINKER:--no-undefined LINKER:--as-needed)

add_library(fake_libcuda SHARED
  arrays.cc capture.cc device.cc event.cc graph.cc kernel.cc lookup.cc memory.cc pool.cc process.cc
  queue.cc stream.cc virtual_memory.cc)
target_link_options(fake_libcuda PRIVATE LINKER:-Bsymbolic-functions)
target_compile_options(fake_libcuda PRIVATE -O0)
target_link_libraries(fake_libcuda PRIVATE mb_fake_machine mb_fingerprint mb_pattern)
set_target_properties(fake_libcuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_library(fake_nvml SHARED nvml.cc)
target_link_libraries(fake_nvml PRIVATE mb_fake_machine)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)

add_library(fake_cudart SHARED runtime.cc)
target_link_libraries(fake_cudart PRIVATE fake_libcuda cuda_header)
set_target_properties(fake_cudart PROPERTIES OUTPUT_NAME cudart)

add_custom_target(fake_cuda)
add_dependencies(fake_cuda fake_libcuda fake_nvml fake_cudart)
