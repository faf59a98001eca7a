hx_part(USES base/options plan/report plan/hardware plan/model plan/cost LIBRARIES PkgConfig::JANSSON)
