foreach(part common memory file)
  add_subdirectory(${part})
endforeach()
