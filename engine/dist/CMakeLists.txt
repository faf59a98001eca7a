hx_part(USES gpu/comm kvstore engine/model engine/exec)
