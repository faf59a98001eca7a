foreach(part transport http access dataplane server store health api openai events)
  add_subdirectory(${part})
endforeach()
