pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.5)
hx_part(USES gpu/device LIBRARIES PkgConfig::HWLOC ${CMAKE_DL_LIBS})
add_library(hx_topology ALIAS hx_gpu_topology)
