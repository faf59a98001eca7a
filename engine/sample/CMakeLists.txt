hx_part(USES engine/model/config LIBRARIES PkgConfig::JANSSON)
