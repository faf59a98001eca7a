hx_part(USES base gpu tiers/common tiers/memory kvstore/schema kvstore/segment kvstore/index)
