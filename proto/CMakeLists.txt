pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET libprotobuf-c)
find_program(PROTOC_C protoc-c REQUIRED)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/helixkv/v1/store.pb-c)
add_custom_command(
  OUTPUT ${generated}.c ${generated}.h
  COMMAND ${PROTOC_C} --proto_path=${CMAKE_CURRENT_SOURCE_DIR} --c_out=${CMAKE_CURRENT_BINARY_DIR} helixkv/v1/store.proto
  DEPENDS helixkv/v1/store.proto
)
add_library(hx_proto STATIC ${generated}.c)
target_include_directories(hx_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(hx_proto PUBLIC PkgConfig::PROTOBUF_C)
