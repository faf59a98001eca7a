hx_part(USES base/options base/text kvstore engine/hub engine/text/tokenizer client LIBRARIES PkgConfig::JANSSON)
