hx_part(USES plan/replay cli/common LIBRARIES PkgConfig::JANSSON)
