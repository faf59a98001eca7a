hx_part(USES base/text LIBRARIES PkgConfig::JANSSON PkgConfig::CRYPTO hx_kvstore)
