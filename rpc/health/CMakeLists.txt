pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
hx_part(USES kvstore rpc/server LIBRARIES PkgConfig::JANSSON)
