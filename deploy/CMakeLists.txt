# Plain lib/, since that is where the program's run path finds the CUDA module.
install(TARGETS helixkv hx_client_shared RUNTIME DESTINATION bin LIBRARY DESTINATION lib)
if(TARGET helixkv_cuda)
  install(TARGETS helixkv_cuda LIBRARY DESTINATION lib)
endif()
if(TARGET helixkv_mpi)
  install(TARGETS helixkv_mpi LIBRARY DESTINATION lib)
endif()
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/helixkv DESTINATION include)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/proto/helixkv/v1 DESTINATION share/helixkv/proto/helixkv
        FILES_MATCHING PATTERN *.proto)
install(FILES grafana/helixkv.json systemd/helixkv.yaml DESTINATION share/helixkv)
install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/CONTRIBUTING.md DESTINATION share/doc/helixkv)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs DESTINATION share/doc/helixkv)
install(FILES systemd/helixkv.service DESTINATION lib/systemd/system)
install(FILES systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME helixkv.conf)

configure_file(helixkv.pc.in helixkv.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/helixkv.pc DESTINATION lib/pkgconfig)
