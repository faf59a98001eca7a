hx_part(USES cli/common LIBRARIES hx_plan PkgConfig::JANSSON)
