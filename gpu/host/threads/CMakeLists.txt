hx_part(USES gpu/device)
