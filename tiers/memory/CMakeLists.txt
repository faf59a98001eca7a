hx_part(USES base gpu gpu/topology tiers/common)
