hx_part(USES rpc/http_api/call LIBRARIES PkgConfig::JANSSON)
