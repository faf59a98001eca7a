hx_part(USES base LIBRARIES PkgConfig::JANSSON hx_kvstore)
