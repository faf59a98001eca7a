add_library(hx_etcd STATIC etcd/client.c etcd/copy.c etcd/endpoints.c etcd/history.c etcd/keys.c etcd/lease.c
  etcd/mirror.c etcd/watch.c placement.c)
target_link_libraries(hx_etcd PUBLIC hx_rpc_transport)

pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
add_library(hx_cluster STATIC
  cluster.c chores.c ledger.c members.c peer.c records.c
  fetch.c fetcher.c runs.c scatter.c
  contexts.c garbage.c holder.c manifest.c naming.c portions.c repair.c replicate.c
  delete_log.c deletes.c forget.c namespaces.c
  epoch.c merge.c pool_record.c rebuild.c retention.c roster.c
  copies.c locate.c service.c status.c)
target_link_libraries(hx_cluster PUBLIC hx_etcd hx_rpc_store PRIVATE PkgConfig::CRYPTO)
