pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET libprotobuf-c)
find_program(PROTOC_C protoc-c REQUIRED)

set(served helixkv/v1/store.proto helixkv/v1/engine.proto helixkv/v1/pool.proto grpc/health/v1/health.proto grpc/reflection/v1/reflection.proto)
set(here ${CMAKE_CURRENT_BINARY_DIR})

# protobuf-c ends a string at its first NUL, which a prompt or a reply may hold. On the wire, bytes are the same.
set(engine helixkv/v1/engine.proto)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${engine})
file(READ ${engine} text)
string(REPLACE "string text" "bytes text" text "${text}")
file(CONFIGURE OUTPUT for_c/${engine} CONTENT "${text}" @ONLY)

hx_folder_uses()
add_library(hx_proto STATIC ${here}/descriptors.c)
foreach(schema ${served} helixkv/internal/descriptor.proto helixkv/internal/peer.proto helixkv/internal/ucx.proto etcd/etcd.proto)
  string(REPLACE .proto .pb-c generated ${here}/${schema})
  add_custom_command(
    OUTPUT ${generated}.c ${generated}.h
    COMMAND ${PROTOC_C} --proto_path=${here}/for_c --proto_path=${CMAKE_CURRENT_SOURCE_DIR} --c_out=${here} ${schema}
    DEPENDS ${schema}
  )
  target_sources(hx_proto PRIVATE ${generated}.c)
endforeach()
target_include_directories(hx_proto SYSTEM PUBLIC ${here})
target_link_libraries(hx_proto PUBLIC PkgConfig::PROTOBUF_C)

set(alpha grpc/reflection/v1alpha/reflection.proto)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS grpc/reflection/v1/reflection.proto)
file(READ grpc/reflection/v1/reflection.proto text)
string(REPLACE "grpc.reflection.v1;" "grpc.reflection.v1alpha;" text "${text}")
file(CONFIGURE OUTPUT ${alpha} CONTENT "${text}" @ONLY)

add_custom_command(
  OUTPUT ${here}/descriptors.c
  COMMAND ${PROTOC_C} --proto_path=${CMAKE_CURRENT_SOURCE_DIR} --proto_path=${here} --include_source_info
          --descriptor_set_out=descriptors.pb ${served} ${alpha}
  COMMAND ${CMAKE_COMMAND} -DIN=descriptors.pb -DOUT=descriptors.c -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS ${served} embed.cmake
)
