hx_part(USES gpu/device gpu/host/threads)
