hx_part(USES gpu/device engine/model/config engine/model/checkpoint LIBRARIES hx_kvstore)
