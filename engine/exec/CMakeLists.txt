hx_part(USES gpu/device engine/model/weights LIBRARIES hx_kvstore)
