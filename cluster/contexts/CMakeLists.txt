hx_part(USES cluster/data)
