add_subdirectory(metadata)
hx_part(USES base tiers/common tiers/file kvstore/schema kvstore/segment/metadata LIBRARIES m)
