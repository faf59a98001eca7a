pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)

add_subdirectory(report)
add_subdirectory(presets)
add_subdirectory(hardware)
add_subdirectory(model)
add_subdirectory(cost)
add_subdirectory(replay)
add_subdirectory(capacity)
add_subdirectory(helix)

# For folders that do not yet name the parts that they use.
add_library(hx_plan INTERFACE)
target_link_libraries(hx_plan INTERFACE hx_plan_capacity hx_plan_helix)
foreach(name report capacity helix_plan)
  add_library(hx_${name} ALIAS hx_plan)
endforeach()
