pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)

add_executable(helixkv
  help.c
  main.c
  output.c
  token_file.c
)
target_link_libraries(helixkv PRIVATE hx_options PkgConfig::JANSSON)
set_target_properties(helixkv PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

target_sources(helixkv PRIVATE prompt.c tokenize.c)
target_link_libraries(helixkv PRIVATE hx_model_files)
