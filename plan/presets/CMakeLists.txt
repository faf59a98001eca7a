# Builds the YAML files of this folder into the program, as the tables of plan/presets/presets.h.
function(preset_rows folder rows_out)
  foreach(name ${ARGN})
    set(path ${CMAKE_CURRENT_LIST_DIR}/${folder}/${name}.yaml)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} digits HEX)
    string(REGEX REPLACE "(..)" "\\\\x\\1" text ${digits})
    string(APPEND rows "{\"${name}\", \"${text}\"},\n")
  endforeach()
  set(${rows_out} "${rows}" PARENT_SCOPE)
endfunction()

preset_rows(. gpus h100 h200 gh200 b200 gb200 gb300 vera-rubin)
preset_rows(networks networks TwoTier-HBD8 TwoTier-HBD64 TwoTier-HBD128 FullFlat)
file(CONFIGURE OUTPUT presets.c @ONLY CONTENT [[
#include "plan/presets/presets.h"
const hx_preset hx_hardware_presets[] = {@gpus@{0}};
const hx_preset hx_network_presets[] = {@networks@{0}};
]])
hx_folder_uses()
add_library(hx_plan_presets STATIC ${CMAKE_CURRENT_BINARY_DIR}/presets.c)
