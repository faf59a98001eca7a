hx_part(USES base/text kvstore/schema engine/model/config LIBRARIES PkgConfig::JANSSON)
