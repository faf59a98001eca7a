hx_part(USES base/text gpu/device LIBRARIES PkgConfig::JANSSON)
