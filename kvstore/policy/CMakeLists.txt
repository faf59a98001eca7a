hx_part(USES base LIBRARIES m)
