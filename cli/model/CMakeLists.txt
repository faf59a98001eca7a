hx_part(USES engine/sched server cli/common LIBRARIES PkgConfig::JANSSON)
