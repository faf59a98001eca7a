hx_part(USES base/text engine/text/tokenizer LIBRARIES PkgConfig::JANSSON)
