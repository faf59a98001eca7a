hx_part(USES base tiers/common tiers/codec tiers/object kvstore/schema kvstore/segment/metadata)
