hx_part(USES cli/common server LIBRARIES PkgConfig::JANSSON)
