foreach(part transport http access dataplane server store health api http_api events)
  add_subdirectory(${part})
endforeach()
