hx_part(USES plan/hardware)
