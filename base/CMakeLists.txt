hx_part()
target_link_libraries(hx_base PUBLIC Threads::Threads m)

if(NOT HELIXKV_GPU_ONLY)
  add_subdirectory(options)
  add_subdirectory(text)
endif()
