pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
hx_part(USES base/text LIBRARIES PkgConfig::XXHASH m)
