add_subdirectory(threads)
add_subdirectory(kernels)
add_subdirectory(vector)
hx_part(USES gpu/comm gpu/device gpu/host/threads gpu/host/kernels gpu/host/vector)
