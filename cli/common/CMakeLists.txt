hx_part(USES base/options client server LIBRARIES PkgConfig::JANSSON)
