hx_part(USES engine/hub engine/text/tokenizer engine/text/jinja engine/text/reply LIBRARIES PkgConfig::JANSSON)
