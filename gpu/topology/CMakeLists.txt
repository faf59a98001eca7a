# Apart from hx_gpu, which builds with no other library.
pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.5)
add_library(hx_topology STATIC bus_id.c placement.c route.c scan_hwloc.c scan_nvml.c topology.c)
target_link_libraries(hx_topology PUBLIC hx_base PRIVATE PkgConfig::HWLOC ${CMAKE_DL_LIBS})
