pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)

add_subdirectory(capacity)
add_subdirectory(helix)
add_subdirectory(report)

add_library(hx_plan STATIC optimum.c replay.c trace.c)
target_link_libraries(hx_plan PUBLIC hx_kvstore PRIVATE PkgConfig::JANSSON)

include(presets/embed.cmake)
target_sources(hx_plan PRIVATE hardware.c model_shape.c quantity.c quantization.c ${CMAKE_CURRENT_BINARY_DIR}/presets.c)
target_link_libraries(hx_plan PUBLIC hx_model_files hx_base_options)
target_sources(hx_plan PRIVATE cost/collective.c cost/csv.c cost/family.c cost/fitted.c cost/kernels.c cost/range.c
                               cost/timings.c)
target_sources(hx_plan PRIVATE hardware_report.c)
target_link_libraries(hx_plan PUBLIC hx_report)
