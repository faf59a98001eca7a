add_subdirectory(mpi)
hx_part(USES base LIBRARIES ${CMAKE_DL_LIBS})
