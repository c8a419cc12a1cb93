add_library(mb_device STATIC
  cuda_device.cc daemon_context.cc host_device.cc sampler.cc task_queue.cc worker.cc)
target_link_libraries(mb_device PUBLIC mb_common)
