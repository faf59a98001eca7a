hx_part(USES engine/grammar/rules engine/text/reply LIBRARIES PkgConfig::JANSSON m)
