hx_part(USES gpu/comm engine/model engine/exec LIBRARIES hx_kvstore)
