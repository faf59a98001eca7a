hx_part(USES gpu/device engine/model/config LIBRARIES PkgConfig::JANSSON)
