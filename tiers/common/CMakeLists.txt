hx_part(USES base gpu)
