# Debian's CMake package for gRPC names plugins that are not installed, and pkg-config takes ten seconds over Abseil.
find_path(GRPC_INCLUDE_DIR grpc/grpc.h REQUIRED)
find_library(GRPC_LIBRARY grpc REQUIRED)
find_library(GPR_LIBRARY gpr REQUIRED)
add_library(hx_grpc_core INTERFACE)
target_include_directories(hx_grpc_core SYSTEM INTERFACE ${GRPC_INCLUDE_DIR})
target_link_libraries(hx_grpc_core INTERFACE ${GRPC_LIBRARY} ${GPR_LIBRARY})

pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

# What both ends need. It knows nothing of the store, so the client library does not link one.
add_library(hx_rpc STATIC
  address.c
  credentials.c
  local_socket.c
  message.c
  transport/call.c
  transport/canceller.c
  transport/channel.c
  transport/core.c
  transport/idler.c
  transport/listener.c
  transport/stuck_socket.c
  wire.c
)
target_link_libraries(hx_rpc PUBLIC hx_base hx_proto PRIVATE hx_grpc_core PkgConfig::CRYPTO PkgConfig::XXHASH)
if(HX_XXHASH_DISPATCH) # found by kvstore/
  target_compile_definitions(hx_rpc PRIVATE HX_XXHASH_DISPATCH)
endif()

add_library(hx_rpc_server STATIC call_queue.c get_stream.c part.c put_stream.c registry.c server.c store_service.c walk.c)
target_sources(hx_rpc_server PRIVATE context_service.c device_buffer.c tenants.c tenants_file.c)
target_sources(hx_rpc_server PRIVATE health.c http_status.c reflection.c standard_calls.c)
target_sources(hx_rpc_server PRIVATE http/connection.c http/listener.c http/request.c http/tls.c)
target_sources(hx_rpc_server PRIVATE engine_service.c inference.c inference_prompt.c)
target_sources(hx_rpc_server PRIVATE openai/api.c openai/completions.c openai/contexts.c openai/fields.c openai/logprobs.c
                                     openai/body_size.c openai/reply.c openai/request.c)
target_sources(hx_rpc_server PRIVATE events/batch.c events/history.c events/publisher.c)
pkg_check_modules(ZMQ REQUIRED IMPORTED_TARGET libzmq)
pkg_check_modules(HTTP REQUIRED IMPORTED_TARGET libevent_extra libevent_core libevent_openssl libssl libcrypto jansson)
target_link_libraries(hx_rpc_server PUBLIC hx_rpc hx_engine PRIVATE PkgConfig::HTTP PkgConfig::ZMQ)
