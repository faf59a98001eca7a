add_subdirectory(comm)
add_subdirectory(device)
if(NOT HELIXKV_GPU_ONLY) # it needs hwloc
  add_subdirectory(topology)
endif()
add_subdirectory(host)
add_subdirectory(cuda)
if(NOT HELIXKV_GPU_ONLY) # it needs xxHash
  add_subdirectory(ipc)
endif()
hx_part(USES gpu/device gpu/host gpu/cuda)
