hx_test(topology/placement hx_gpu_topology)

pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
add_library(stand_in_nvml SHARED stand_in_nvml.c)
target_link_libraries(stand_in_nvml PRIVATE PkgConfig::JANSSON)
set_target_properties(stand_in_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1 C_VISIBILITY_PRESET default)
