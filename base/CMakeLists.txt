add_library(hx_base STATIC clock.c dtype.c error.c file.c hex.c log.c metrics.c size.c)
target_link_libraries(hx_base PUBLIC Threads::Threads m)
