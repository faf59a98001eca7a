#include "plan/capacity/site.h"

#include "kvstore/events/trace_recorder.h"
#include "kvstore/schema/index_size.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/store.h"
#include "plan/report/text.h"

#include <math.h>

/* Of a disk's budget, 1/32 is for the catalog and the index, up to 1/16 is dead until it is compacted, and up to 1/32
 * lies in small holes. This is halfway, and what small servers show. */
#define LIVE_DISK_SHARE 0.92

const hx_site_tier_words hx_site_tiers[HX_SITE_TIERS] = {{"HBM", "device", "--device-mem", "a GPU"},
                                                         {"DRAM", "dram", "--dram", "a node"},
                                                         {"NVMe", "disk", "--disk", "a node"},
                                                         {"pool", "pool", "--pool", "in all"}};

static hx_status check_hardware(const hx_site *site)
{
    static const char *const needed[] = {"host-link",  "dram",      "nvme-size", "nvme-read",
                                         "nvme-write", "nvme-dwpd", "scale-out"};
    char missing[128] = "";
    for (size_t index = 0; index < HX_HARDWARE_FIGURES; index++) {
        hx_figure figure = hx_hardware_figure(&site->hardware, index);
        for (size_t i = 0; i < HX_COUNT(needed) - (site->nodes == 1); i++) {
            size_t used = strlen(missing);
            if (figure.value == 0 && !strcmp(figure.key, needed[i]))
                snprintf(missing + used, sizeof missing - used, "%s%s", used ? ", " : "", figure.key);
        }
    }
    return *missing ? HX_FAIL(HX_INVALID,
                              "a capacity plan needs figures that %s lacks: %s; add them to its file, or start that "
                              "from a preset with a line like 'preset: h100'",
                              site->hardware.name, missing)
                    : HX_OK;
}

static double weight_bytes(const hx_site *site)
{
    return site->model.parameters * hx_weight_bytes(site->weights);
}

/* An even share of a node, or whole nodes. */
static double round_up_gpus(const hx_site *site, double gpus)
{
    double node_gpus = site->hardware.node_gpus;
    if (gpus > node_gpus)
        return ceil(gpus / node_gpus) * node_gpus;
    while (fmod(node_gpus, gpus) != 0)
        gpus++;
    return gpus;
}

static hx_status place_model(hx_site *site)
{
    const hx_hardware *hardware = &site->hardware;
    double longest_bytes = (site->trace->longest_blocks + 1.0) * HX_TRACE_BLOCK_TOKENS * site->token_bytes;
    double least = hx_model_gpus_needed(&site->model, hardware, site->weights, 1);
    double ample = round_up_gpus(site, hx_model_gpus_needed(&site->model, hardware, site->weights, longest_bytes));
    double there = site->nodes ? site->nodes * hardware->node_gpus : UINT32_MAX;
    double gpus = site->model_gpus ? site->model_gpus : fmin(ample, there);
    if (gpus < least)
        return HX_FAIL(HX_INVALID,
                       "%s does not fit in %.0f x %s: it needs %.0f GPUs for its %s of %s weights, and %.0f with the "
                       "trace's longest context; raise %s",
                       site->model_name, gpus, hardware->name, least, hx_amount(weight_bytes(site), HX_UNIT_BYTES).text,
                       hx_precision_name(site->weights), ample, site->model_gpus ? "--gpus" : "--nodes");
    if (gpus > there)
        return HX_FAIL(HX_INVALID, "--gpus %.0f is for one copy of the model, but the nodes have %.0f; raise --nodes",
                       gpus, there);
    site->model_gpus = (uint32_t)gpus;
    site->nodes = site->nodes ? site->nodes : (uint32_t)ceil(gpus / hardware->node_gpus);
    site->gpus = floor(site->nodes * hardware->node_gpus / gpus) * gpus;
    site->free_hbm_bytes = floor(HX_USABLE_HBM * hardware->hbm_bytes - weight_bytes(site) / gpus);
    return HX_OK;
}

static void time_traffic(hx_site *site)
{
    const hx_trace *trace = site->trace;
    double count = (double)trace->request_count, span_s = trace->requests[trace->request_count - 1].at_s;
    site->trace_s = span_s >= 1e-3 && !trace->untimed_requests ? span_s * count / (count - 1) : NAN;
    site->scale = site->requests_per_s > 0 && !isnan(site->trace_s) ? site->requests_per_s * site->trace_s / count : 1;
    if (site->requests_per_s == 0)
        site->requests_per_s = count / site->trace_s;
}

hx_status hx_site_open(hx_site *site)
{
    const hx_model_config *config = &site->model.config;
    hx_namespace_spec spec = {.layers = config->layers,
                              .kv_heads = config->kv_heads,
                              .head_dim = config->head_dim,
                              .latent_dim = config->latent.dim,
                              .block_tokens = site->block_tokens,
                              .dtype = site->kv_dtype};
    HX_TRY(hx_spec_check(&spec));
    site->token_bytes = (double)hx_spec_block_bytes(&spec) / spec.block_tokens;
    size_t header_bytes = hx_segment_layout_of(&spec, 2).header_end - hx_segment_layout_of(&spec, 1).header_end;
    site->disk_share = LIVE_DISK_SHARE / (1 + (double)header_bytes / (double)hx_spec_block_bytes(&spec));
    HX_TRY(place_model(site));
    HX_TRY(check_hardware(site));
    site->replicas = HX_MIN(site->replicas, site->nodes);
    time_traffic(site);
    /* The GPUs of a node share its store, and the nodes of one copy of the model share their requests. */
    uint32_t servers = (uint32_t)fmin(site->nodes, site->gpus / site->model_gpus);
    site->spread = (hx_trace){0};
    return site->random_routing && servers > 1 ? hx_trace_spread(site->trace, servers, &site->spread) : HX_OK;
}

void hx_site_close(hx_site *site)
{
    hx_trace_free(&site->spread);
}

const hx_trace *hx_site_trace(const hx_site *site, hx_site_tier tier)
{
    return tier != HX_SITE_POOL && site->spread.request_count ? &site->spread : site->trace;
}

/* What one more block of the trace adds to a tier's size. */
static double size_step(const hx_site *site, hx_site_tier tier)
{
    const double holders[] = {site->gpus, site->nodes, site->nodes * site->disk_share,
                              site->disk_share / site->replicas};
    return HX_TRACE_BLOCK_TOKENS * site->token_bytes * site->scale / holders[tier];
}

double hx_site_blocks(const hx_site *site, hx_site_tier tier, double size_bytes)
{
    return floor(size_bytes / size_step(site, tier) + 1e-6);
}

double hx_site_size(const hx_site *site, hx_site_tier tier, double blocks)
{
    return ceil(blocks * size_step(site, tier));
}

double hx_site_room(const hx_site *site, hx_site_tier tier)
{
    return tier == HX_SITE_HBM ? site->free_hbm_bytes : tier == HX_SITE_DRAM ? site->hardware.dram_bytes : INFINITY;
}

double hx_site_node_index_blocks(const hx_site *site)
{
    return (double)hx_index_blocks_of_host(0, (uint64_t)fmin(site->hardware.dram_bytes, 0x1p63));
}

double hx_site_index_blocks(const hx_site *site, hx_site_tier tier)
{
    double tokens = hx_site_node_index_blocks(site) * site->block_tokens * site->nodes;
    return floor(tokens / (tier == HX_SITE_POOL ? site->replicas : 1) / HX_TRACE_BLOCK_TOKENS / site->scale);
}

double hx_site_arrival_s(const hx_site *site, size_t request)
{
    return isnan(site->trace_s) ? (double)request / site->requests_per_s : site->trace->requests[request].at_s;
}

double hx_site_duration_s(const hx_site *site)
{
    return isnan(site->trace_s) ? (double)site->trace->request_count / site->requests_per_s : site->trace_s;
}

double hx_site_host_link(const hx_site *site)
{
    double links = site->hardware.node_gpus * site->hardware.host_link_bytes_per_s;
    return site->hardware.dram_bytes_per_s > 0 ? fmin(links, site->hardware.dram_bytes_per_s) : links;
}

double hx_site_network(const hx_site *site)
{
    return site->nodes > 1 ? site->hardware.node_gpus * site->hardware.scale_out.bytes_per_s : INFINITY;
}

double hx_site_prefill_s(const hx_site *site, double cached_tokens, double tokens)
{
    /* A full hit still computes the last token. */
    double new_tokens = fmax(tokens - cached_tokens, 1);
    double flops = site->hardware.flops[hx_hardware_arithmetic(&site->hardware, site->weights)];
    return hx_model_prefill_flops(&site->model, cached_tokens, new_tokens) /
           (site->model_gpus * flops * site->prefill_efficiency);
}

double hx_site_first_token_s(const hx_site *site, const double cached_tokens[HX_SITE_TIERS], double tokens,
                             double drives)
{
    const hx_hardware *hardware = &site->hardware;
    double share = site->model_gpus / hardware->node_gpus, own_nodes = ceil(share);
    double drive_speed = fmax(drives, 1) * hardware->nvme_read_bytes_per_s;
    double link = fmin(site->model_gpus * hardware->host_link_bytes_per_s, own_nodes * hx_site_host_link(site));
    double pool_speed = fmin(share * hx_site_network(site), site->nodes * drive_speed);
    /* The tiers are read at the same time, and all but HBM share the host link. */
    double loaded = cached_tokens[HX_SITE_DRAM] + cached_tokens[HX_SITE_NVME] + cached_tokens[HX_SITE_POOL];
    double load_s =
        site->token_bytes * fmax(loaded / link, fmax(cached_tokens[HX_SITE_NVME] / (own_nodes * drive_speed),
                                                     cached_tokens[HX_SITE_POOL] / pool_speed));
    double cached = loaded + cached_tokens[HX_SITE_HBM];
    /* Each new token reads its own experts, until all have been read. */
    double parameters = fmin(site->model.active_parameters * fmax(tokens - cached, 1), site->model.parameters);
    double read_bytes = parameters * hx_weight_bytes(site->weights) + tokens * site->token_bytes;
    double compute_s =
        fmax(hx_site_prefill_s(site, cached, tokens), read_bytes / (site->model_gpus * hardware->hbm_bytes_per_s));
    /* Loads and compute overlap but for one layer. */
    return fmax(load_s, compute_s) + fmin(load_s, compute_s) / site->model.config.layers;
}
