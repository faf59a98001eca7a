hx_part(USES base/options plan/report plan/presets)
