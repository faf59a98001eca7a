hx_part(USES gpu/device kvstore engine/model/config engine/model/checkpoint)
