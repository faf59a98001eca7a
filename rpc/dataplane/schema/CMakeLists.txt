# What both ends of a call make of a spec and a part. It must not use the store.
hx_part(USES kvstore/schema proto)
