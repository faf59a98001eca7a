foreach(part common codec memory file object simulated)
  add_subdirectory(${part})
endforeach()
