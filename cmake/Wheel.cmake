# The install component `wheel`, which is all that scikit-build-core packs. MEMBROKER_PREBUILT names
# a finished build folder to take the files from, so that nothing is compiled again.

find_program(PATCHELF_PROGRAM patchelf)
need(PATCHELF_PROGRAM patchelf)

set(built "${PROJECT_BINARY_DIR}")
if(MEMBROKER_PREBUILT)
  set(built "${MEMBROKER_PREBUILT}")
endif()
install(CODE "
  execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
    bash [[${PROJECT_SOURCE_DIR}/scripts/wheel-contents.sh]]
    [[${CMAKE_COMMAND}]] [[${built}]] [[${SKBUILD_PLATLIB_DIR}]])"
  COMPONENT wheel EXCLUDE_FROM_ALL)
