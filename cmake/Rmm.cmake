# RMM and the CUDA runtime that it was built for, which ./dev puts into .deps/rmm. Only tests and
# benchmarks use them, and those are left out where the targets cuda_runtime and rmm do not exist.

block()
  set(root "${PROJECT_SOURCE_DIR}/.deps/rmm")
  file(GLOB complete CONFIGURE_DEPENDS "${root}/packages.txt")
  if(complete)
    add_library(cuda_runtime INTERFACE)
    target_include_directories(cuda_runtime SYSTEM INTERFACE "${root}/nvidia/cu13/include")
    target_link_libraries(cuda_runtime INTERFACE "${root}/nvidia/cu13/lib/libcudart.so.13")

    # Its headers must not mix with those of another version that lie beside cuda.h.
    target_include_directories(cuda_header SYSTEM BEFORE INTERFACE
      "$<$<BOOL:$<TARGET_PROPERTY:USES_CUDA_RUNTIME>>:${root}/nvidia/cu13/include>")
    set_target_properties(cuda_runtime PROPERTIES
      COMPATIBLE_INTERFACE_BOOL USES_CUDA_RUNTIME INTERFACE_USES_CUDA_RUNTIME ON)

    add_library(rmm INTERFACE)
    target_include_directories(rmm SYSTEM INTERFACE "${root}/librmm/include"
      "${root}/librmm/include/rapids" "${root}/rapids_logger/include")
    # librmm.so needs the logger, but has no path to it.
    target_link_libraries(rmm INTERFACE cuda_runtime "${root}/librmm/lib64/librmm.so"
      -Wl,--push-state,--no-as-needed "${root}/rapids_logger/lib64/librapids_logger.so"
      -Wl,--pop-state)
  else()
    message(NOTICE "RMM is not in .deps/rmm, so its tests and benchmarks are left out")
  endif()
endblock()
