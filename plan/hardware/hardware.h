/* The machine that a plan is for: a built-in preset, or a YAML file that may start from one. Every figure keeps its
 * source. Plain values, for any thread. */
#ifndef HX_PLAN_HARDWARE_HARDWARE_H
#define HX_PLAN_HARDWARE_HARDWARE_H

#include "helixkv/status.h"

#include <stdbool.h>
#include <stddef.h>

typedef enum hx_precision { HX_PLAN_FP4, HX_PLAN_FP8, HX_PLAN_BF16, HX_PRECISIONS } hx_precision;

static inline double hx_precision_bytes(hx_precision precision)
{
    return precision == HX_PLAN_FP4 ? 0.5 : precision == HX_PLAN_FP8 ? 1 : 2;
}

static inline const char *hx_precision_name(hx_precision precision)
{
    return precision == HX_PLAN_FP4 ? "fp4" : precision == HX_PLAN_FP8 ? "fp8" : "bf16";
}

/* Bytes a weight. FP4 has an 8-bit scale for every 16. */
static inline double hx_weight_bytes(hx_precision precision)
{
    return hx_precision_bytes(precision) + (precision == HX_PLAN_FP4 ? 1.0 / 16 : 0);
}

/* For one GPU, in one direction. */
typedef struct hx_fabric {
    double bytes_per_s;
    double latency_s, efficiency; /* 0 for what NCCL's measured timings give */
} hx_fabric;

enum { HX_HARDWARE_FIGURES = 20, HX_HARDWARE_TEXT_BYTES = 256 };

/* A figure is 0 where nobody gave it. HBM, its bandwidth, bf16 and the two counts are always there. */
typedef struct hx_hardware {
    char name[HX_HARDWARE_TEXT_BYTES];      /* UTF-8 if from the file's text, without control characters */
    const struct hx_kernel_family *kernels; /* never NULL */
    /* One GPU. */
    double hbm_bytes, hbm_bytes_per_s;
    double flops[HX_PRECISIONS]; /* dense */
    double host_link_bytes_per_s;
    hx_fabric scale_up, scale_out; /* NVLink, and the NIC */
    double domain_gpus;            /* that scale-up joins; a whole number */
    /* One node. */
    double node_gpus; /* a whole number */
    double dram_bytes, dram_bytes_per_s;
    /* One drive. */
    double nvme_bytes, nvme_read_bytes_per_s, nvme_write_bytes_per_s, nvme_writes_per_day;
    char sources[HX_HARDWARE_FIGURES][HX_HARDWARE_TEXT_BYTES]; /* see hx_hardware_figure */
} hx_hardware;

/* A preset's name, in any case and with or without "-sxm" or "-nvl72", or else a file's path. */
hx_status hx_hardware_read(const char *preset_or_path, hx_hardware *hardware_out);
/* HX_NOT_FOUND if there is none of that name. */
hx_status hx_hardware_preset(const char *name, hx_hardware *hardware_out);
/* The preset's own spelling, always at the same address, or NULL with the error set. */
const char *hx_hardware_preset_name(const char *name);
/* Replaces the domain and both fabrics with those of a built-in network, such as FullFlat. */
hx_status hx_hardware_use_network(hx_hardware *hardware, const char *network);

/* A figure as a report shows it. */
typedef struct hx_figure {
    const char *key;    /* in YAML */
    double value;       /* in bytes, seconds and FLOP */
    char text[32];      /* "3.35 TB/s" */
    const char *source; /* borrowed from the hardware; empty if the figure was not given */
} hx_figure;

/* `index` is below HX_HARDWARE_FIGURES. */
hx_figure hx_hardware_figure(const hx_hardware *hardware, size_t index);

/* A GPU without arithmetic in a format widens it to the next that it has. */
hx_precision hx_hardware_arithmetic(const hx_hardware *hardware, hx_precision precision);

#endif
