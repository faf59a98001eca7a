pkg_check_modules(ZSTD REQUIRED IMPORTED_TARGET libzstd)
hx_part(USES base LIBRARIES PkgConfig::ZSTD)
