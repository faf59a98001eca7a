hx_part(USES cli/common LIBRARIES hx_capacity hx_helix_plan hx_report PkgConfig::JANSSON)
