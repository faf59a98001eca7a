hx_part(USES kvstore engine/exec engine/dist engine/sample)
