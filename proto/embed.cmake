# Run as a script: writes the descriptor set IN to OUT as C, for proto/descriptors.h.
file(READ ${IN} digits HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes ${digits})
file(WRITE ${OUT} "#include \"proto/descriptors.h\"
const uint8_t hx_descriptor_set[] = {${bytes}};
const size_t hx_descriptor_set_bytes = sizeof hx_descriptor_set;
")
