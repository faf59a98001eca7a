add_subdirectory(automata)
add_subdirectory(rules)
add_subdirectory(schema)
hx_part(USES engine/grammar/schema LIBRARIES PkgConfig::JANSSON)
