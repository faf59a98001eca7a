hx_part(USES base gpu gpu/topology tiers/common tiers/memory kvstore/schema kvstore/policy)
