# Each folder of sources is one part: a static library that names the other folders that it uses.
#
#   hx_part(USES tiers/file kvstore/schema LIBRARIES PkgConfig::XXHASH)
#
# in kvstore/segment makes hx_kvstore_segment from that folder's C files. It may use only parts that were added before
# it, so no two can use each other. tests/layout.py holds every #include to the same lists, which it reads from parts.txt.
function(hx_part)
  cmake_parse_arguments(ARG "" "" "USES;LIBRARIES" ${ARGN})
  hx_folder_uses(${ARG_USES})
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  string(REPLACE / _ target hx_${folder})
  list(TRANSFORM ARG_USES REPLACE / _)
  list(TRANSFORM ARG_USES PREPEND hx_)
  file(GLOB sources *.c)
  # A new file changes its folder's time. With the glob's own CONFIGURE_DEPENDS, ninja would never be up to date.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR})
  add_library(${target} STATIC ${sources})
  target_link_libraries(${target} PUBLIC ${ARG_USES} PRIVATE ${ARG_LIBRARIES})
endfunction()

# The list alone, for a folder that makes its targets itself, such as a module or a program.
function(hx_folder_uses)
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  get_property(earlier GLOBAL PROPERTY HX_FOLDERS)
  foreach(used ${ARGN})
    if(NOT used IN_LIST earlier)
      message(FATAL_ERROR "${folder} cannot use ${used}, which does not come before it")
    endif()
  endforeach()
  set_property(GLOBAL APPEND PROPERTY HX_FOLDERS ${folder})
  list(JOIN ARGN " " uses)
  file(APPEND ${PROJECT_BINARY_DIR}/parts.txt "${folder}: ${uses}\n")
endfunction()

file(WRITE ${PROJECT_BINARY_DIR}/parts.txt "")
