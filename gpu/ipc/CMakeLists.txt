pkg_check_modules(ROW_HASH REQUIRED IMPORTED_TARGET libxxhash)
hx_part(USES gpu/device gpu/cuda LIBRARIES PkgConfig::ROW_HASH)
