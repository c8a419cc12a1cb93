# The target python_package makes <build>/python/membroker, which PYTHONPATH=<build>/python finds.
set(package "${PROJECT_BINARY_DIR}/python/membroker")

add_library(membroker_python MODULE
  native/array_export.cc native/c_functions.cc native/callbacks.cc native/conversions.cc
  native/errors.cc native/handle.cc native/interpreter.cc native/library_call.cc native/module.cc)
# The limited API, so that one build serves Python 3.10 and every later one.
target_compile_definitions(membroker_python PRIVATE Py_LIMITED_API=0x030a0000 PY_SSIZE_T_CLEAN)
target_link_libraries(membroker_python PRIVATE mb_common membroker::membroker Python::Module)
make_self_contained(membroker_python native/exports.map)

set(destination lib/python3/dist-packages/membroker)
file(RELATIVE_PATH to_libraries "/${destination}" "/${CMAKE_INSTALL_LIBDIR}")
set_target_properties(membroker_python PROPERTIES
  OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY "${package}"
  INSTALL_RPATH "$ORIGIN/${to_libraries}")

# Only on request, because `./dev build` does not make it.
install(TARGETS membroker_python DESTINATION "${destination}" COMPONENT python EXCLUDE_FROM_ALL)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/membroker"
  membroker/*.py membroker/*.pyi membroker/py.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  install(FILES "membroker/${source}" DESTINATION "${destination}/${folder}"
    COMPONENT python EXCLUDE_FROM_ALL)
  # The build folder gets links, so that an edit needs no build.
  file(MAKE_DIRECTORY "${package}/${folder}")
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/membroker/${source}" "${package}/${source}" SYMBOLIC)
endforeach()
file(CREATE_LINK "${PROJECT_BINARY_DIR}/bin" "${package}/bin" SYMBOLIC)

# The dataclasses of status() are generated from the .proto files.
set(records "${package}/_status_records.py")
file(GLOB protos CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/proto/membroker/v1/*.proto")
add_custom_command(OUTPUT "${records}" BYPRODUCTS descriptors.pb
  COMMAND protobuf::protoc "-I${PROJECT_SOURCE_DIR}/proto" --descriptor_set_out=descriptors.pb
          ${protos}
  COMMAND "${CMAKE_COMMAND}" -E env "PYTHONPATH=${PROJECT_SOURCE_DIR}/scripts"
          "${Python_EXECUTABLE}" -B "${CMAKE_CURRENT_SOURCE_DIR}/generate_status.py" descriptors.pb
          "${records}"
  DEPENDS ${protos} generate_status.py "${PROJECT_SOURCE_DIR}/scripts/proto_schema.py" VERBATIM)
target_sources(membroker_python PRIVATE "${records}")
install(FILES "${records}" DESTINATION "${destination}" COMPONENT python EXCLUDE_FROM_ALL)

add_custom_target(python_package)
add_dependencies(python_package membroker_python membroker_cli membrokerd membroker_preload)
