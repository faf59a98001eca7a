hx_part(USES base/options base/text kvstore plan/report plan/hardware plan/model plan/replay
        LIBRARIES PkgConfig::JANSSON)
