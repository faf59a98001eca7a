pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
hx_part(USES rpc/store LIBRARIES PkgConfig::JANSSON)
