foreach(part common memory file simulated)
  add_subdirectory(${part})
endforeach()
