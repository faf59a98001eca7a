hx_part(USES base/options base/text plan/report plan/hardware plan/model plan/replay
        LIBRARIES PkgConfig::JANSSON hx_kvstore)
