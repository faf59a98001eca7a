hx_part(USES base tiers/common kvstore/schema kvstore/segment kvstore/index kvstore/transfer)
