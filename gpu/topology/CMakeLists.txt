pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.5)
hx_part(USES gpu/device LIBRARIES PkgConfig::HWLOC ${CMAKE_DL_LIBS})
