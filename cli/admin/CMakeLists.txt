hx_part(USES gpu/topology plan/report server cli/common LIBRARIES PkgConfig::JANSSON)
