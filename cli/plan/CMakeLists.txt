hx_part(USES plan/capacity plan/helix cli/common LIBRARIES PkgConfig::JANSSON)
