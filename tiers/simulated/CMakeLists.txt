hx_part(USES base tiers/common tiers/file)
