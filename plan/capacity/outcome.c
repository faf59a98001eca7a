#include "plan/capacity/outcome.h"

#include "kvstore/events/trace_recorder.h"

#include <math.h>
#include <stdlib.h>

#define DAY_S 86400.0

/* How much of something is taken by each byte that each tier supplies, and by each that is written to it. */
typedef struct byte_costs {
    double read[HX_SITE_TIERS], written[HX_SITE_TIERS];
} byte_costs;

typedef struct replayed_tiers {
    const hx_site *site;
    hx_replay_step *const *steps;
    double *values; /* room for one for each request */
} replayed_tiers;

/* A block comes from the fastest tier that has it. Returns the tokens of all tiers. */
static double share_out(const replayed_tiers *in, size_t request, double tokens_out[HX_SITE_TIERS])
{
    uint32_t found = 0;
    for (size_t tier = 0; tier < HX_SITE_TIERS; tier++) {
        uint32_t depth = HX_MAX(found, in->steps[tier][request].hit_blocks);
        tokens_out[tier] = (double)(depth - found) * HX_TRACE_BLOCK_TOKENS;
        found = depth;
    }
    return (double)found * HX_TRACE_BLOCK_TOKENS;
}

static void count_hits(const replayed_tiers *in, hx_capacity_outcome *outcome)
{
    const hx_trace *trace = in->site->trace;
    double supplied[HX_SITE_TIERS] = {0}, written[HX_SITE_TIERS] = {0}, hits = 0, late_hits = 0, late_tokens = 0;
    for (size_t i = 0; i < trace->request_count; i++) {
        double tokens[HX_SITE_TIERS], found = share_out(in, i, tokens);
        for (size_t tier = 0; tier < HX_SITE_TIERS; tier++) {
            supplied[tier] += tokens[tier];
            written[tier] += in->steps[tier][i].written_blocks;
        }
        hits += found;
        late_hits += i >= trace->request_count / 2 ? found : 0;
        late_tokens += i >= trace->request_count / 2 ? trace->requests[i].tokens : 0;
    }
    for (hx_site_tier tier = 0; tier < HX_SITE_TIERS; tier++) {
        double blocks = hx_site_blocks(in->site, tier, outcome->tiers[tier].size_bytes);
        blocks = fmin(blocks, hx_site_index_blocks(in->site, tier));
        outcome->tiers[tier].hit_rate = hx_share_of_trace(trace, supplied[tier]);
        outcome->tiers[tier].fills = blocks > 0 ? written[tier] / blocks : NAN;
    }
    outcome->hit_rate = hx_share_of_trace(trace, hits);
    outcome->late_hit_rate = late_hits / fmax(late_tokens, 1);
}

static hx_flow flow_of(const replayed_tiers *in, const byte_costs *costs)
{
    const hx_site *site = in->site;
    double duration_s = hx_site_duration_s(site), window_s = fmin(duration_s, HX_PEAK_WINDOW_S);
    if (isnan(duration_s))
        return (hx_flow){NAN, NAN};
    double total = 0, recent = 0, most = 0;
    for (size_t i = 0, oldest = 0; i < site->trace->request_count; i++) {
        double tokens[HX_SITE_TIERS], value = 0;
        share_out(in, i, tokens);
        for (size_t tier = 0; tier < HX_SITE_TIERS; tier++)
            value += tokens[tier] * costs->read[tier] +
                     costs->written[tier] * in->steps[tier][i].written_blocks * HX_TRACE_BLOCK_TOKENS;
        in->values[i] = value;
        total += value;
        recent += value;
        while (hx_site_arrival_s(site, i) - hx_site_arrival_s(site, oldest) >= window_s)
            recent -= in->values[oldest++];
        most = fmax(most, recent);
    }
    double bytes = site->token_bytes * site->scale / site->nodes;
    return (hx_flow){bytes * total / duration_s, bytes * fmax(most / window_s, total / duration_s)};
}

static double write_factor(const hx_site *site, hx_site_tier tier)
{
    return tier < HX_SITE_NVME ? 1 : site->write_amplification * (tier == HX_SITE_POOL ? site->replicas : 1);
}

static void count_drives(const replayed_tiers *in, hx_capacity_outcome *outcome)
{
    const hx_site *site = in->site;
    const hx_hardware *drive = &site->hardware;
    const hx_tier_load *nvme = &outcome->tiers[HX_SITE_NVME], *pool = &outcome->tiers[HX_SITE_POOL];
    /* A drive divides its time between reads and writes. */
    byte_costs seconds = {0};
    for (hx_site_tier tier = HX_SITE_NVME; tier <= HX_SITE_POOL; tier++) {
        seconds.read[tier] = 1 / drive->nvme_read_bytes_per_s;
        seconds.written[tier] = write_factor(site, tier) / drive->nvme_write_bytes_per_s;
    }
    hx_drives *drives = &outcome->drives;
    drives->daily_bytes = (nvme->written.mean + pool->written.mean) * DAY_S;
    drives->needed[HX_BY_CAPACITY] = (nvme->size_bytes + pool->size_bytes / site->nodes) / drive->nvme_bytes;
    drives->needed[HX_BY_BANDWIDTH] = flow_of(in, &seconds).peak;
    drives->needed[HX_BY_ENDURANCE] = drives->daily_bytes / (drive->nvme_bytes * drive->nvme_writes_per_day);
    drives->binding = hx_drives_binding(drives);
    drives->count = ceil(drives->needed[drives->binding] * (1 - 1e-12));
    drives->writes_per_day = drives->daily_bytes / (fmax(drives->count, 1) * drive->nvme_bytes);
}

static void count_traffic(const replayed_tiers *in, hx_capacity_outcome *outcome)
{
    const hx_site *site = in->site;
    hx_tier_load *tiers = outcome->tiers;
    for (hx_site_tier tier = 0; tier < HX_SITE_TIERS; tier++) {
        byte_costs reads = {0}, writes = {0};
        reads.read[tier] = 1;
        writes.written[tier] = write_factor(site, tier);
        tiers[tier].read = flow_of(in, &reads);
        tiers[tier].written = flow_of(in, &writes);
    }
    count_drives(in, outcome);
    double drive_time = outcome->drives.needed[HX_BY_BANDWIDTH] / fmax(outcome->drives.count, 1);
    double network = fmax(tiers[HX_SITE_POOL].read.peak, tiers[HX_SITE_POOL].written.peak) / hx_site_network(site);
    /* What the slower tiers supply reaches the GPUs through DRAM. */
    double loads = flow_of(in, &(byte_costs){.read = {0, 1, 1, 1}}).peak;
    tiers[HX_SITE_HBM].busy = flow_of(in, &(byte_costs){.read = {1}, .written = {1}}).peak /
                              (site->hardware.node_gpus * site->hardware.hbm_bytes_per_s);
    tiers[HX_SITE_DRAM].busy = fmax(loads, tiers[HX_SITE_DRAM].written.peak) / hx_site_host_link(site);
    tiers[HX_SITE_NVME].busy = tiers[HX_SITE_NVME].size_bytes > 0 ? drive_time : 0;
    tiers[HX_SITE_POOL].busy = tiers[HX_SITE_POOL].size_bytes > 0 ? fmax(drive_time, network) : 0;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static hx_prefill time_prefills(const replayed_tiers *in, double drives)
{
    const hx_site *site = in->site;
    size_t count = site->trace->request_count;
    double wait_s = 0, compute_s = 0;
    for (size_t i = 0; i < count; i++) {
        double cached[HX_SITE_TIERS], found = share_out(in, i, cached), tokens = site->trace->requests[i].tokens;
        wait_s += in->values[i] = hx_site_first_token_s(site, cached, tokens, drives);
        compute_s += hx_site_prefill_s(site, found, tokens);
    }
    qsort(in->values, count, sizeof *in->values, compare);
    return (hx_prefill){wait_s / (double)count, in->values[hx_div_up(count, 2) - 1],
                        in->values[hx_div_up(99 * count, 100) - 1],
                        compute_s / (double)count * site->model_gpus * site->requests_per_s};
}

hx_status hx_outcome_predict(hx_replays *replays, const double sizes[HX_SITE_TIERS], hx_capacity_outcome *outcome_out)
{
    hx_capacity_outcome outcome = {0};
    for (hx_site_tier tier = 0; tier < HX_SITE_TIERS; tier++) {
        HX_TRY(hx_replays_step(replays, sizes, tier));
        outcome.tiers[tier].size_bytes = sizes[tier];
    }
    replayed_tiers in = {replays->site, replays->steps, calloc(replays->site->trace->request_count, sizeof(double))};
    if (!in.values)
        return HX_OUT_OF_MEMORY();
    count_hits(&in, &outcome);
    count_traffic(&in, &outcome);
    outcome.prefill = time_prefills(&in, outcome.drives.count);
    free(in.values);
    *outcome_out = outcome;
    return HX_OK;
}

hx_status hx_outcome_compare(hx_replays *replays, hx_capacity_outcome *outcome, hx_site_tier tier)
{
    double sizes[HX_SITE_TIERS], blocks = hx_site_blocks(replays->site, tier, outcome->tiers[tier].size_bytes);
    hx_outcome_sizes(outcome, sizes);
    for (hx_compared_policy policy = 0; policy < HX_COMPARED_POLICIES; policy++)
        HX_TRY(hx_replays_hit_rate(replays, hx_replays_case(replays->site, sizes, tier, policy, blocks),
                                   &outcome->tiers[tier].alone[policy]));
    return HX_OK;
}

void hx_outcome_sizes(const hx_capacity_outcome *outcome, double sizes_out[HX_SITE_TIERS])
{
    for (size_t tier = 0; tier < HX_SITE_TIERS; tier++)
        sizes_out[tier] = outcome->tiers[tier].size_bytes;
}

hx_bound hx_drives_binding(const hx_drives *drives)
{
    hx_bound binding = HX_BY_CAPACITY;
    for (hx_bound bound = HX_BY_BANDWIDTH; bound < HX_BOUNDS; bound++)
        binding = drives->needed[bound] > drives->needed[binding] ? bound : binding;
    return binding;
}

const char *hx_bound_name(hx_bound bound)
{
    return (const char *const[]){"capacity", "bandwidth", "endurance"}[bound];
}
