pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
hx_part(USES base/options rpc/events rpc/health rpc/openai LIBRARIES hx_cli_common hx_cluster hx_topology PkgConfig::JANSSON)
