add_library(hx_base STATIC clock.c copy.c dtype.c error.c file.c hex.c log.c metrics.c size.c time_slice.c
                           timeline.c worker.c)
target_link_libraries(hx_base PUBLIC Threads::Threads m)

if(HELIXKV_GPU_ONLY)
  return()
endif()

# Apart from hx_base, so that the client library does not need libyaml.
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)
add_library(hx_options STATIC config_file.c option_table.c options.c)
target_link_libraries(hx_options PUBLIC hx_base PRIVATE PkgConfig::YAML)
