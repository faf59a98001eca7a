# Debian's CMake package for gRPC names plugins that are not installed, and pkg-config takes ten seconds over Abseil.
find_path(GRPC_INCLUDE_DIR grpc/grpc.h REQUIRED)
find_library(GRPC_LIBRARY grpc REQUIRED)
find_library(GPR_LIBRARY gpr REQUIRED)
add_library(hx_grpc_core INTERFACE)
target_include_directories(hx_grpc_core SYSTEM INTERFACE ${GRPC_INCLUDE_DIR})
target_link_libraries(hx_grpc_core INTERFACE ${GRPC_LIBRARY} ${GPR_LIBRARY})
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

# Only UCX's headers are needed here. The library is loaded when an operator turns it on.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h REQUIRED)

hx_part(USES base proto LIBRARIES hx_grpc_core PkgConfig::CRYPTO PkgConfig::XXHASH ${CMAKE_DL_LIBS})
target_sources(hx_rpc_transport PRIVATE local/calls.c local/listener.c local/proof.c local/socket.c)
target_sources(hx_rpc_transport PRIVATE ucx/context.c ucx/devices.c ucx/library.c ucx/link.c)
target_include_directories(hx_rpc_transport SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
if(HX_XXHASH_DISPATCH) # found by kvstore/
  target_compile_definitions(hx_rpc_transport PRIVATE HX_XXHASH_DISPATCH)
endif()
