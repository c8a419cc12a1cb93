# The target python_package makes <build>/python/membroker, which PYTHONPATH=<build>/python finds.
set(package "${PROJECT_BINARY_DIR}/python/membroker")

add_library(membroker_python MODULE
  native/call.cc native/callbacks.cc native/errors.cc native/exchange.cc native/handle.cc
  native/interpreter.cc native/library.cc native/module.cc native/values.cc)
# The limited API, so that one build serves Python 3.11 and every later one.
target_compile_definitions(membroker_python PRIVATE Py_LIMITED_API=0x030b0000 PY_SSIZE_T_CLEAN)
target_link_libraries(membroker_python PRIVATE mb_common membroker::membroker Python::Module)
target_link_options(membroker_python PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)

set(destination lib/python3/dist-packages/membroker)
file(RELATIVE_PATH to_libraries "/${destination}" "/${CMAKE_INSTALL_LIBDIR}")
set_target_properties(membroker_python PROPERTIES
  OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY "${package}"
  INSTALL_RPATH "$ORIGIN/${to_libraries}")

# Links, so that an edit needs no build.
file(GLOB sources CONFIGURE_DEPENDS membroker/*.py membroker/*.pyi membroker/py.typed)
file(MAKE_DIRECTORY "${package}")
foreach(source IN LISTS sources ITEMS "${PROJECT_BINARY_DIR}/bin")
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK "${source}" "${package}/${name}" SYMBOLIC)
endforeach()

add_custom_target(python_package)
add_dependencies(python_package membroker_python membroker_cli membrokerd membroker_preload)

# Only on request, because `./dev build` does not make it.
install(TARGETS membroker_python DESTINATION "${destination}" COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${sources} DESTINATION "${destination}" COMPONENT python EXCLUDE_FROM_ALL)
