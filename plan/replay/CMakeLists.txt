hx_part(USES base kvstore LIBRARIES PkgConfig::JANSSON)
