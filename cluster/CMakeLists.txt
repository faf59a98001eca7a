foreach(part etcd records membership data contexts deletes rebuild)
  add_subdirectory(${part})
endforeach()

hx_part(USES rpc/store cluster/deletes cluster/rebuild)
