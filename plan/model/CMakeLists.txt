hx_part(USES base/text engine/model/config engine/hub plan/hardware LIBRARIES PkgConfig::JANSSON)
