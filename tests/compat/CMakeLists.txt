add_subdirectory(programs)

# The quick part. `./dev check-compat` runs it all, with every form of installation.
foreach(name elf launchers preloads programs python)
  add_test(NAME compat.${name} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/run.sh" "${PROJECT_BINARY_DIR}"
    --form=build --form=install -m "not slow" ${name}_test.py)
  set_tests_properties(compat.${name} PROPERTIES LABELS compat TIMEOUT 300 SKIP_RETURN_CODE 77)
endforeach()
