# The calling end, for libhelixkv.so and the pool alike. It must not use the store.
hx_part(USES rpc/transport rpc/dataplane/schema)
