foreach(part etcd records membership data contexts deletes rebuild moves)
  add_subdirectory(${part})
endforeach()

hx_part(USES rpc/store cluster/deletes cluster/rebuild cluster/moves)
