hx_part(USES base tiers/common kvstore/schema kvstore/policy kvstore/index)
