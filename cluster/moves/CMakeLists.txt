hx_part(USES cluster/contexts)
