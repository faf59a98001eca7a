/* The YAML files of this folder, which its CMakeLists.txt builds into the program. */
#ifndef HX_PLAN_PRESETS_PRESETS_H
#define HX_PLAN_PRESETS_PRESETS_H

typedef struct hx_preset {
    const char *name, *yaml;
} hx_preset;

/* Each ends with a NULL name. */
extern const hx_preset hx_hardware_presets[], hx_network_presets[];

#endif
