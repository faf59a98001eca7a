pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

add_subdirectory(model)
add_subdirectory(hub)
add_subdirectory(text)
add_subdirectory(exec)
add_subdirectory(dist)
add_subdirectory(sample)
add_subdirectory(sched)

# For folders that do not yet name the parts that they use.
add_library(hx_engine INTERFACE)
target_link_libraries(hx_engine INTERFACE hx_engine_sched hx_engine_text_chat hx_gpu hx_gpu_ipc)
add_library(hx_chat ALIAS hx_engine)
add_library(hx_model_files ALIAS hx_engine)
