# The programs that the suite runs. None knows of membroker.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/compat/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
add_custom_target(compat_programs)
add_dependencies(compat_programs fake_libcuda fake_nvml)

# compat_program(name source [flag...]): the flags are for both the compiler and the linker.
function(compat_program name source)
  add_executable(compat_${name} ${source})
  set_target_properties(compat_${name} PROPERTIES OUTPUT_NAME ${name} UNITY_BUILD OFF)
  target_compile_options(compat_${name} PRIVATE ${ARGN})
  target_link_options(compat_${name} PRIVATE ${ARGN})
  target_link_libraries(compat_${name} PRIVATE ${CMAKE_DL_LIBS})
  add_dependencies(compat_programs compat_${name})
endfunction()

compat_program(allocate allocate.c)

if(MEMBROKER_TOOLCHAIN)
  # Like NVIDIA's driver, this build of the stand-in loads no C++ runtime into a program.
  make_self_contained(fake_libcuda driver_exports.map)
  make_self_contained(fake_nvml driver_exports.map)
  return()
endif()

compat_program(no_cuda no_cuda.c)
compat_program(static no_cuda.c -static)
compat_program(look_for_driver look_for_driver.c)
compat_program(allocate_linked allocate.c -DLINKED)
target_link_libraries(compat_allocate_linked PRIVATE fake_libcuda)
foreach(sanitizer address thread undefined)
  compat_program(allocate_${sanitizer} allocate.c -fsanitize=${sanitizer})
  compat_program(allocate_linked_${sanitizer} allocate.c -DLINKED -fsanitize=${sanitizer})
  target_link_libraries(compat_allocate_linked_${sanitizer} PRIVATE fake_libcuda)
endforeach()

add_library(dlsym_wrapper MODULE dlsym_wrapper.c)
add_dependencies(compat_programs dlsym_wrapper)
