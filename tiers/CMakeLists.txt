pkg_check_modules(URING REQUIRED IMPORTED_TARGET liburing)
add_library(hx_tiers STATIC completion.c disk.c extents.c io_queue.c memory.c)
target_link_libraries(hx_tiers PUBLIC hx_gpu PRIVATE PkgConfig::URING)
