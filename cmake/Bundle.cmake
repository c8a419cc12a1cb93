# The target bundle_contents builds what scripts/bundle.sh packs. bundle_programs.txt lists the
# programs, and gpu_BACKING_tests.txt the GPU tests to run with each backing, relative
# to the build folder.

function(write_program_list file)
  list(TRANSFORM ARGN REPLACE ".+"
    "$<PATH:RELATIVE_PATH,$<TARGET_FILE:\\0>,${PROJECT_BINARY_DIR}>\n")
  list(JOIN ARGN "" lines)
  file(GENERATE OUTPUT "${PROJECT_BINARY_DIR}/${file}" CONTENT "${lines}")
endfunction()

block()
  # scale_bench's jobs use the stand-in driver.
  set(programs membroker_preload membroker_agent membroker_task fake_libcuda fake_nvml)
  foreach(folder daemon/server client/cli examples tests/gpu tests/bench tests/bench/allocators)
    get_directory_property(targets DIRECTORY "${PROJECT_SOURCE_DIR}/${folder}" BUILDSYSTEM_TARGETS)
    foreach(target IN LISTS targets)
      get_target_property(type ${target} TYPE)
      if(type MATCHES "EXECUTABLE|MODULE_LIBRARY")
        list(APPEND programs ${target})
      endif()
    endforeach()
  endforeach()

  write_program_list(bundle_programs.txt ${programs})
  foreach(backing auto ipc vmm)
    get_property(gpu_tests GLOBAL PROPERTY MEMBROKER_GPU_TESTS_${backing})
    write_program_list(gpu_${backing}_tests.txt ${gpu_tests})
  endforeach()
  add_custom_target(bundle_contents)
  add_dependencies(bundle_contents python_examples python_package ${programs})
endblock()
