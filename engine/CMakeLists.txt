pkg_check_modules(MODEL_FILE_LIBS REQUIRED IMPORTED_TARGET jansson oniguruma libutf8proc libcurl libcrypto)

add_library(hx_model_files STATIC checkpoint.c json.c model_config.c weight_files.c)
target_link_libraries(hx_model_files PUBLIC hx_base PRIVATE PkgConfig::MODEL_FILE_LIBS)
