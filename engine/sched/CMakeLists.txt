hx_part(USES engine/exec engine/dist engine/sample LIBRARIES hx_kvstore)
