pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
hx_part(USES engine/model/cache engine/model/checkpoint server cli/common LIBRARIES PkgConfig::JANSSON PkgConfig::XXHASH)
