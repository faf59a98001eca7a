hx_part(USES gpu/device gpu/cuda)
