hx_part(USES cluster/records)
