# Man pages and shell completion, made from the programs' own --help so that they cannot drift.
find_package(Python3 REQUIRED COMPONENTS Interpreter)

set(share "${PROJECT_BINARY_DIR}/share")
set(keys "${PROJECT_SOURCE_DIR}/docs/configuration.md")

# A target that writes the manuals of the programs in ARGN, among them `page`.
function(add_manuals name page)
  list(TRANSFORM ARGN REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE arguments)
  if(membrokerd IN_LIST ARGN)
    list(APPEND arguments --configuration "${keys}")
  endif()
  add_custom_command(OUTPUT "${share}/man/${page}"
    COMMAND Python3::Interpreter -B "${CMAKE_CURRENT_SOURCE_DIR}/make_manuals.py"
            --version "${PROJECT_VERSION}" --out "${share}" ${arguments}
    DEPENDS ${ARGN} "${keys}" completion_scripts.py help_text.py make_manuals.py man_pages.py
    VERBATIM)
  add_custom_target(${name} ALL DEPENDS "${share}/man/${page}")
endfunction()

add_manuals(manuals man1/membroker.1 membroker_cli membrokerd)
add_manuals(plugin_manuals man8/membroker-device-plugin.8 membroker-device-plugin)

install(DIRECTORY "${share}/man/" TYPE MAN OPTIONAL)
install(DIRECTORY "${share}/bash-completion" "${share}/fish" "${share}/zsh" TYPE DATA OPTIONAL)
