pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
hx_part(USES engine/grammar engine/sched engine/text/chat rpc/store LIBRARIES PkgConfig::JANSSON)
