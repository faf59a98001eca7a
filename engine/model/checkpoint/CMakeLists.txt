hx_part(USES base/text kvstore LIBRARIES PkgConfig::JANSSON PkgConfig::CRYPTO)
