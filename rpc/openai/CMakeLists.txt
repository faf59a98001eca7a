pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
hx_part(USES rpc/api LIBRARIES PkgConfig::JANSSON)
