# Reports all the missing packages at once, under the names by which one installs them.

# need(VARIABLE PACKAGE): notes Debian's PACKAGE as missing unless VARIABLE is true.
function(need found package)
  if(NOT ${found})
    set_property(GLOBAL APPEND PROPERTY MEMBROKER_MISSING ${package})
  endif()
endfunction()

function(fail_if_any_missing)
  get_property(missing GLOBAL PROPERTY MEMBROKER_MISSING)
  if(missing)
    list(REMOVE_DUPLICATES missing)
    list(JOIN missing " " missing)
    message(FATAL_ERROR "Building membroker needs more packages. On Debian, run:\n"
      "  apt-get install ${missing}\nElsewhere, install their equivalents.")
  endif()
endfunction()
