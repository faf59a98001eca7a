hx_part(USES base gpu tiers/common)
