hx_part(USES cli/common server LIBRARIES hx_report PkgConfig::JANSSON)
