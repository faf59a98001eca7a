# The real CUDA sources on the CPU. A program uses them when this directory's emulated/ is on its LD_LIBRARY_PATH.
set(emulated_dir ${CMAKE_CURRENT_BINARY_DIR}/emulated)

add_library(hx_cuda_emulator SHARED runtime/device.c runtime/graph.c runtime/memory.c runtime/nccl.c runtime/queue.c
                                    runtime/stream.c)
target_link_libraries(hx_cuda_emulator PUBLIC hx_cuda_headers Threads::Threads)
target_compile_options(hx_cuda_emulator PRIVATE -Wno-missing-prototypes) # nccl.h declares some functions with ()
target_link_options(hx_cuda_emulator PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/runtime/exports.map)
set_target_properties(hx_cuda_emulator PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  C_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${emulated_dir}
)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/simt/CMakeLists.txt)
  add_subdirectory(simt)
endif()
