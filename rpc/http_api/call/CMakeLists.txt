hx_part(USES rpc/api LIBRARIES PkgConfig::JANSSON)
