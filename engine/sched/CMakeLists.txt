hx_part(USES kvstore engine/grammar engine/exec engine/dist engine/sample)
