hx_part(USES base gpu tiers/common tiers/memory tiers/file kvstore/schema kvstore/segment kvstore/bucket kvstore/index)
