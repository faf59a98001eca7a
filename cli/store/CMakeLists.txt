pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
hx_part(USES cli/common server LIBRARIES PkgConfig::JANSSON PkgConfig::XXHASH)
