hx_part(USES engine/hub engine/model/cache plan/replay cli/common LIBRARIES PkgConfig::JANSSON)
