hx_part(USES gpu/device kvstore engine/model/weights)
