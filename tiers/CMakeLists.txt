foreach(part common memory file)
  add_subdirectory(${part})
endforeach()

add_library(hx_tiers INTERFACE)
target_link_libraries(hx_tiers INTERFACE hx_tiers_memory hx_tiers_file)
