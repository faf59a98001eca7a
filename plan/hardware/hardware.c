#include "plan/hardware/hardware.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/options/config_file.h"
#include "plan/hardware/family.h"
#include "plan/hardware/quantity.h"
#include "plan/presets/presets.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#define AT(member) offsetof(hx_hardware, member)

static const struct figure {
    const char *key;
    size_t offset;
    hx_quantity kind;
    bool required;
} figures[HX_HARDWARE_FIGURES] = {
    {"hbm", AT(hbm_bytes), HX_BYTES, true},
    {"hbm-bandwidth", AT(hbm_bytes_per_s), HX_BYTES_PER_S, true},
    {"bf16", AT(flops[HX_PLAN_BF16]), HX_FLOPS, true},
    {"fp8", AT(flops[HX_PLAN_FP8]), HX_FLOPS, false},
    {"fp4", AT(flops[HX_PLAN_FP4]), HX_FLOPS, false},
    {"gpus-per-node", AT(node_gpus), HX_WHOLE, true},
    {"domain", AT(domain_gpus), HX_WHOLE, true},
    {"scale-up", AT(scale_up.bytes_per_s), HX_BYTES_PER_S, false},
    {"scale-up-latency", AT(scale_up.latency_s), HX_SECONDS, false},
    {"scale-up-efficiency", AT(scale_up.efficiency), HX_SHARE, false},
    {"scale-out", AT(scale_out.bytes_per_s), HX_BYTES_PER_S, false},
    {"scale-out-latency", AT(scale_out.latency_s), HX_SECONDS, false},
    {"scale-out-efficiency", AT(scale_out.efficiency), HX_SHARE, false},
    {"host-link", AT(host_link_bytes_per_s), HX_BYTES_PER_S, false},
    {"dram", AT(dram_bytes), HX_BYTES, false},
    {"dram-bandwidth", AT(dram_bytes_per_s), HX_BYTES_PER_S, false},
    {"nvme-size", AT(nvme_bytes), HX_BYTES, false},
    {"nvme-read", AT(nvme_read_bytes_per_s), HX_BYTES_PER_S, false},
    {"nvme-write", AT(nvme_write_bytes_per_s), HX_BYTES_PER_S, false},
    {"nvme-dwpd", AT(nvme_writes_per_day), HX_NUMBER, false},
};

typedef char short_text[HX_HARDWARE_TEXT_BYTES];

/* What one file says, before it is laid over its preset. */
typedef struct layer {
    hx_hardware said;
    bool given[HX_HARDWARE_FIGURES];
    short_text preset, network, kernels, source;
} layer;

static double *value_of(hx_hardware *hardware, size_t index)
{
    return (double *)((char *)hardware + figures[index].offset);
}

/* Cuts between characters, and leaves nothing that a terminal would obey. */
static void copy_text(short_text to, const char *from)
{
    size_t length = strnlen(from, HX_HARDWARE_TEXT_BYTES - 1);
    while (length && ((unsigned char)from[length] & 0xc0) == 0x80)
        length--;
    for (size_t i = 0; i < length; i++)
        to[i] = iscntrl((unsigned char)from[i]) ? ' ' : from[i];
    to[length] = '\0';
}

/* Whether `text` is `name` and then `ending`, whatever their case, spaces, dashes and underscores. */
static bool is_name(const char *text, const char *name, const char *ending)
{
    for (;; text++, name++) {
        text += strspn(text, " -_");
        name += strspn(name, "-");
        if (!*name)
            return !strcasecmp(text, ending);
        if (tolower((unsigned char)*text) != tolower((unsigned char)*name))
            return false;
    }
}

static hx_status find_preset(const hx_preset *presets, const char *name, const hx_preset **preset_out)
{
    char names[HX_ERROR_BYTES] = "";
    for (const hx_preset *preset = presets; preset->name; preset++) {
        if (is_name(name, preset->name, "") || is_name(name, preset->name, "sxm") ||
            is_name(name, preset->name, "nvl72")) {
            *preset_out = preset;
            return HX_OK;
        }
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s%s", used ? ", " : "", preset->name);
    }
    return HX_FAIL(HX_NOT_FOUND, "'%s' is not one of %s", name, names);
}

static hx_status read_text(const char *key, const char *value, size_t item, const hx_preset *among, short_text to)
{
    if (item)
        return HX_FAIL(HX_INVALID, "'%s' must have one plain value, not a list", key);
    if (*to)
        return HX_FAIL(HX_INVALID, "'%s' is set twice; keep one", key);
    const hx_preset *preset = NULL;
    if (among && find_preset(among, value, &preset) != HX_OK)
        return HX_FAIL(HX_INVALID, "%s: %s", key, hx_last_error());
    copy_text(to, preset ? preset->name : value);
    return HX_OK;
}

/* A figure is VALUE, or [VALUE, SOURCE]. */
static hx_status read_figure(layer *in, size_t index, const char *value, size_t item)
{
    const struct figure *figure = &figures[index];
    if (item > 2)
        return HX_FAIL(HX_INVALID, "'%s' takes VALUE or [VALUE, \"SOURCE\"]; quote a source with commas", figure->key);
    if (item == 2) {
        copy_text(in->said.sources[index], value);
        return HX_OK;
    }
    if (in->given[index])
        return HX_FAIL(HX_INVALID, "'%s' is set twice; keep one", figure->key);
    in->given[index] = true;
    if (hx_quantity_parse(figure->kind, value, value_of(&in->said, index)) != HX_OK)
        return HX_FAIL(HX_INVALID, "%s: %s", figure->key, hx_last_error());
    return figure->required && *value_of(&in->said, index) == 0 ? HX_FAIL(HX_INVALID, "%s must be above 0", figure->key)
                                                                : HX_OK;
}

static hx_status read_entry(void *context, const char *key, const char *value, size_t item)
{
    layer *in = context;
    if (is_name(key, "name", ""))
        return read_text(key, value, item, NULL, in->said.name);
    if (is_name(key, "source", ""))
        return read_text(key, value, item, NULL, in->source);
    if (is_name(key, "preset", ""))
        return read_text(key, value, item, hx_hardware_presets, in->preset);
    if (is_name(key, "kernels", "")) {
        HX_TRY(read_text(key, value, item, NULL, in->kernels));
        return hx_kernel_family_find(value, &in->said.kernels);
    }
    if (is_name(key, "network", ""))
        return read_text(key, value, item, hx_network_presets, in->network);
    char keys[HX_ERROR_BYTES] = "name, source, preset, kernels, network";
    for (size_t i = 0; i < HX_COUNT(figures); i++) {
        if (is_name(key, figures[i].key, ""))
            return read_figure(in, i, value, item);
        size_t used = strlen(keys);
        snprintf(keys + used, sizeof keys - used, ", %s", figures[i].key);
    }
    return HX_FAIL(HX_INVALID, "unknown key '%.40s'; the keys are %s", key, keys);
}

static hx_status apply_preset(const hx_preset *presets, const char *name, hx_hardware *hardware);

/* The recursion is as deep as the built-in presets start from each other. */
static hx_status apply_layer(layer *in, const char *origin, hx_hardware *hardware)
{
    if (*in->preset)
        HX_TRY(apply_preset(hx_hardware_presets, in->preset, hardware));
    if (*in->network)
        HX_TRY(apply_preset(hx_network_presets, in->network, hardware));
    if (*in->said.name)
        copy_text(hardware->name, in->said.name);
    if (in->said.kernels)
        hardware->kernels = in->said.kernels;
    for (size_t i = 0; i < HX_COUNT(figures); i++) {
        if (!in->given[i])
            continue;
        *value_of(hardware, i) = *value_of(&in->said, i);
        copy_text(hardware->sources[i], *in->said.sources[i] ? in->said.sources[i] : *in->source ? in->source : origin);
    }
    return HX_OK;
}

static hx_status apply_preset(const hx_preset *presets, const char *name, hx_hardware *hardware)
{
    const hx_preset *preset;
    layer in = {0};
    HX_TRY(find_preset(presets, name, &preset));
    HX_TRY(hx_config_text_read(preset->name, preset->yaml, read_entry, &in));
    return apply_layer(&in, preset->name, hardware);
}

hx_status hx_hardware_preset(const char *name, hx_hardware *hardware_out)
{
    hx_hardware hardware = {0};
    HX_TRY(apply_preset(hx_hardware_presets, name, &hardware));
    *hardware_out = hardware;
    return HX_OK;
}

const char *hx_hardware_preset_name(const char *name)
{
    const hx_preset *preset;
    return find_preset(hx_hardware_presets, name, &preset) == HX_OK ? preset->name : NULL;
}

hx_status hx_hardware_use_network(hx_hardware *hardware, const char *network)
{
    return apply_preset(hx_network_presets, network, hardware);
}

static hx_status read_file(const char *path, hx_hardware *hardware_out)
{
    layer in = {0};
    hx_hardware hardware = {0};
    short_text file_name;
    copy_text(file_name, strrchr(path, '/') ? strrchr(path, '/') + 1 : path);
    hx_error_text_to_ascii(file_name);
    HX_TRY(hx_config_file_read(path, read_entry, &in));
    if (!*in.said.name)
        copy_text(in.said.name, file_name);
    HX_TRY(apply_layer(&in, file_name, &hardware));
    for (size_t i = 0; i < HX_COUNT(figures); i++)
        if (figures[i].required && *value_of(&hardware, i) == 0)
            return HX_FAIL(HX_INVALID, "%s has no '%s'; add it, or start from a preset with a line like 'preset: h100'",
                           path, figures[i].key);
    if (!hardware.kernels)
        HX_TRY(hx_kernel_family_find(hardware.flops[HX_PLAN_FP4] > 0 ? "blackwell" : "hopper", &hardware.kernels));
    *hardware_out = hardware;
    return HX_OK;
}

hx_status hx_hardware_read(const char *preset_or_path, hx_hardware *hardware_out)
{
    hx_status status = hx_hardware_preset(preset_or_path, hardware_out);
    if (status != HX_NOT_FOUND)
        return status;
    if (stat(preset_or_path, &(struct stat){0}) != 0 && !strpbrk(preset_or_path, "/."))
        return HX_FAIL(HX_NOT_FOUND, "hardware %s, nor a YAML file", hx_last_error());
    return read_file(preset_or_path, hardware_out);
}

hx_figure hx_hardware_figure(const hx_hardware *hardware, size_t index)
{
    hx_figure figure = {.key = figures[index].key, .source = hardware->sources[index]};
    memcpy(&figure.value, (const char *)hardware + figures[index].offset, sizeof figure.value);
    snprintf(figure.text, sizeof figure.text, "%s", hx_quantity_format(figures[index].kind, figure.value).text);
    return figure;
}

hx_precision hx_hardware_arithmetic(const hx_hardware *hardware, hx_precision precision)
{
    while (precision < HX_PLAN_BF16 && hardware->flops[precision] == 0)
        precision++;
    return precision;
}
