#include "plan/capacity/answer.h"

#include "kvstore/events/trace_recorder.h"
#include "plan/hardware/hardware_report.h"
#include "plan/hardware/quantity.h"

#include <math.h>

#define AMOUNT(value, unit) hx_amount(value, HX_UNIT_##unit).text
#define CELL(value, unit) hx_report_cell(report, "%s", AMOUNT(value, unit))
/* Drives are sold in powers of ten. */
#define DECIMAL(bytes) hx_quantity_format(HX_BYTES, nextafter(bytes, 0)).text

enum { NEW_TOKENS = 512, SHORTEST_CONTEXT = 2048, CONTEXTS = 6 };

static const char *const policy_names[HX_COMPARED_POLICIES] = {"learned", "LRU", "optimum"};

static void add_summary(hx_report *report, const hx_capacity_answer *answer)
{
    const hx_capacity_plan *plan = answer->plan;
    const hx_site *site = plan->site;
    const hx_capacity_outcome *chosen = &plan->chosen;
    hx_report_text(report,
                   "%s: %s requests, at %s a second to %u node%s of %.0f GPUs. A copy of the model takes %u GPU%s "
                   "with %s weights, and a token's KV is %s in %s.",
                   site->trace_name, AMOUNT((double)site->trace->request_count, NONE),
                   isnan(site->requests_per_s) ? "an unknown number" : AMOUNT(site->requests_per_s, NONE), site->nodes,
                   site->nodes == 1 ? "" : "s", site->hardware.node_gpus, site->model_gpus,
                   site->model_gpus == 1 ? "" : "s", hx_precision_name(site->weights), AMOUNT(site->token_bytes, BYTES),
                   hx_dtype_name(site->kv_dtype));
    hx_report_figure(report, "Hit rate", AMOUNT(chosen->hit_rate, SHARE), "of at most %s",
                     AMOUNT(plan->unbounded_hit_rate, SHARE));
    if (chosen->drives.count > 0)
        hx_report_figure(report, "Drives a node", AMOUNT(chosen->drives.count, NONE), "of %s; %s binds",
                         DECIMAL(site->hardware.nvme_bytes), hx_bound_name(chosen->drives.binding));
    else
        hx_report_figure(report, "Drives a node", "0", "%s",
                         plan->sized == HX_SITE_TIERS ? "as asked" : "since memory alone is enough");
    hx_report_figure(report, "Mean first token", AMOUNT(chosen->prefill.mean_s, SECONDS), "against %s recomputing",
                     AMOUNT(plan->uncached.prefill.mean_s, SECONDS));
    if (!isnan(site->requests_per_s))
        hx_report_figure(report, "GPUs busy in prefill", AMOUNT(chosen->prefill.busy_gpus, NONE),
                         "against %s recomputing", AMOUNT(plan->uncached.prefill.busy_gpus, NONE));
    for (size_t i = 0; i < answer->warnings->count; i++)
        hx_report_warning(report, "%s", answer->warnings->items[i].text);
}

static void add_tiers(hx_report *report, const hx_capacity_plan *plan)
{
    hx_report_heading(report, "Tiers");
    hx_report_table(report, "<tier|size|<|hit rate|alone|LRU|optimum|reads|peak|writes|peak|busy");
    for (size_t tier = 0; tier < HX_SITE_TIERS; tier++) {
        const hx_tier_load *load = &plan->chosen.tiers[tier];
        if (load->size_bytes == 0)
            continue;
        hx_report_cell(report, "%s", hx_site_tiers[tier].name);
        CELL(load->size_bytes, BYTES);
        hx_report_cell(report, "%s", hx_site_tiers[tier].scope);
        CELL(load->hit_rate, SHARE);
        for (size_t policy = 0; policy < HX_COMPARED_POLICIES; policy++)
            CELL(load->alone[policy], SHARE);
        CELL(load->read.mean, BYTES_A_SECOND);
        CELL(load->read.peak, BYTES_A_SECOND);
        CELL(load->written.mean, BYTES_A_SECOND);
        CELL(load->written.peak, BYTES_A_SECOND);
        CELL(load->busy, SHARE);
    }
    hx_report_note(
        report,
        "A tier's hit rate is what it supplies because no faster one can. 'alone' is all that it has, beside "
        "what LRU and a policy that knows the future would have. Speeds are a node's; the peak is the busiest "
        "%d s, and 'busy' its share of the tier's link or drives.",
        HX_PEAK_WINDOW_S);
}

static void add_smallest(hx_report *report, const hx_capacity_plan *plan)
{
    hx_report_heading(report, "Smallest sizes that hit %s", AMOUNT(plan->target, SHARE));
    hx_report_table(report, "<tier|learned|LRU|optimum|<|<");
    for (hx_site_tier tier = 0; tier < HX_SITE_TIERS; tier++) {
        double room = hx_site_room(plan->site, tier);
        bool fits = !(plan->smallest[tier][HX_COMPARED_STORE] > room);
        hx_report_cell(report, "%s", hx_site_tiers[tier].name);
        for (size_t policy = 0; policy < HX_COMPARED_POLICIES; policy++) {
            double size_bytes = plan->smallest[tier][policy];
            hx_report_cell(report, "%s", isnan(size_bytes) ? "none" : AMOUNT(size_bytes, BYTES));
        }
        hx_report_cell(report, "%s", hx_site_tiers[tier].scope);
        hx_report_cell(report, "%s%s", fits ? "" : "there is only ", fits ? "" : AMOUNT(room, BYTES));
    }
    hx_report_note(report, "Any one row is enough. Tiers hold copies of each other, so their sizes do not add up.");
}

static void add_drives(hx_report *report, const hx_capacity_plan *plan)
{
    const hx_site *site = plan->site;
    const hx_hardware *drive = &site->hardware;
    const hx_drives *drives = &plan->chosen.drives;
    if (drives->count == 0)
        return;
    hx_report_heading(report, "Drives");
    hx_report_table(report, "<for|drives a node|<one drive");
    for (hx_bound bound = 0; bound < HX_BOUNDS; bound++) {
        hx_report_cell(report, "%s", hx_bound_name(bound));
        CELL(drives->needed[bound], NONE);
        if (bound == HX_BY_CAPACITY)
            hx_report_cell(report, "holds %s", DECIMAL(drive->nvme_bytes));
        else if (bound == HX_BY_BANDWIDTH)
            hx_report_cell(report, "reads %s or writes %s", AMOUNT(drive->nvme_read_bytes_per_s, BYTES_A_SECOND),
                           AMOUNT(drive->nvme_write_bytes_per_s, BYTES_A_SECOND));
        else
            hx_report_cell(report, "is rated for %s DWPD", AMOUNT(drive->nvme_writes_per_day, NONE));
        if (bound == drives->binding)
            hx_report_mark_row(report);
    }
    if (!isnan(drives->daily_bytes))
        hx_report_text(report, "A node writes %s a day, which is %s drive writes a day (DWPD) on each of its %.0f.",
                       DECIMAL(drives->daily_bytes), AMOUNT(drives->writes_per_day, NONE), drives->count);
    if (plan->chosen.tiers[HX_SITE_POOL].size_bytes > 0 && site->replicas > 1)
        hx_report_note(report, "The pool writes and holds each block %u times (--replicas).", site->replicas);
    double dram_bytes = plan->smallest[HX_SITE_DRAM][HX_COMPARED_STORE];
    if (plan->sized != HX_SITE_TIERS && dram_bytes <= hx_site_room(site, HX_SITE_DRAM))
        hx_report_text(report, "With %s of DRAM a node, the target needs no drives.", AMOUNT(dram_bytes, BYTES));
}

static void add_prefill_row(hx_report *report, const char *name, const hx_prefill *prefill)
{
    hx_report_cell(report, "%s", name);
    CELL(prefill->mean_s, SECONDS);
    CELL(prefill->p50_s, SECONDS);
    CELL(prefill->p99_s, SECONDS);
}

static void add_first_token(hx_report *report, const hx_capacity_plan *plan)
{
    const hx_site *site = plan->site;
    hx_report_heading(report, "Time to the first token");
    hx_report_table(report, "<the trace|mean|p50|p99");
    add_prefill_row(report, "with these tiers", &plan->chosen.prefill);
    add_prefill_row(report, "recomputing", &plan->uncached.prefill);

    hx_point points[HX_SITE_TIERS + 1][CONTEXTS];
    hx_series series[HX_SITE_TIERS + 1];
    double longest = fmax((double)site->trace->longest_blocks * HX_TRACE_BLOCK_TOKENS, 4 * SHORTEST_CONTEXT);
    hx_report_table(report, "context|from HBM|DRAM|NVMe|pool|recomputed");
    for (size_t row = 0, tokens = SHORTEST_CONTEXT; row < CONTEXTS && (double)tokens < 2 * longest;
         row++, tokens *= 4) {
        CELL((double)tokens, NONE);
        for (size_t source = 0; source <= HX_SITE_TIERS; source++) {
            double cached[HX_SITE_TIERS + 1] = {0};
            cached[source] = (double)tokens;
            double wait_s = hx_site_first_token_s(site, cached, (double)tokens + NEW_TOKENS, plan->chosen.drives.count);
            CELL(wait_s, SECONDS);
            points[source][row] = (hx_point){(double)tokens, wait_s, NULL};
            series[source] = source < HX_SITE_TIERS
                                 ? (hx_series){hx_site_tiers[source].name, points[source], row + 1, HX_STROKE_LINE}
                                 : (hx_series){"recomputed", points[source], row + 1, HX_STROKE_DASHED};
        }
    }
    hx_report_plot(report, &(hx_plot){.title = "Reading a context back, against computing it again",
                                      .x = {"context, in tokens", HX_UNIT_NONE, true},
                                      .y = {"first token", HX_UNIT_SECONDS, true},
                                      .series = series,
                                      .series_count = HX_COUNT(series)});
    hx_report_note(report,
                   "Each context is followed by %d new tokens. Nothing queues, the GPUs prefill at %s of their peak "
                   "(--prefill-efficiency), and a node reads from %.0f drive%s.",
                   NEW_TOKENS, AMOUNT(site->prefill_efficiency, SHARE), fmax(plan->chosen.drives.count, 1),
                   plan->chosen.drives.count > 1 ? "s" : "");
}

static void add_cost_row(hx_report *report, const char *name, const hx_cost *cost)
{
    hx_report_cell(report, "%s", name);
    CELL(cost->count, NONE);
    CELL(cost->price, NONE);
    CELL(cost->watts, NONE);
    CELL(cost->yearly, NONE);
}

static void add_bill(hx_report *report, const hx_bill *bill)
{
    hx_report_heading(report, "Cost and power of all nodes");
    hx_report_table(report, "<|count|price|watts|cost a year");
    add_cost_row(report, "DRAM, in GB", &bill->dram_gb);
    add_cost_row(report, "drives", &bill->drives);
    add_cost_row(report, "the cache", &bill->cache);
    hx_report_mark_row(report);
    add_cost_row(report, "GPUs that it spares", &bill->spared_gpus);
    hx_report_note(report, "From your figures, in your currency; what has none is left out. A year's cost is its share "
                           "of the price, and the energy. HBM comes with the GPUs.");
}

static void plot_sweep(hx_report *report, const hx_capacity_plan *plan, hx_site_tier tier)
{
    const hx_sweep *sweep = &plan->sweeps[tier];
    hx_point points[HX_COMPARED_POLICIES + 1][HX_COUNT(sweep->outcomes)];
    hx_series series[HX_COMPARED_POLICIES + 1];
    for (size_t line = 0; line <= HX_COMPARED_POLICIES; line++) {
        for (size_t i = 0; i < sweep->count; i++) {
            const hx_tier_load *load = &sweep->outcomes[i].tiers[tier];
            points[line][i] = (hx_point){
                load->size_bytes, line < HX_COMPARED_POLICIES ? load->alone[line] : sweep->outcomes[i].hit_rate, NULL};
        }
        series[line] = line < HX_COMPARED_POLICIES
                           ? (hx_series){policy_names[line], points[line], sweep->count, HX_STROKE_LINE}
                           : (hx_series){"with the other tiers", points[line], sweep->count, HX_STROKE_DASHED};
    }
    char title[64], label[64];
    snprintf(title, sizeof title, "Hit rate of %s alone", hx_site_tiers[tier].name);
    snprintf(label, sizeof label, "%s %s", hx_site_tiers[tier].name, hx_site_tiers[tier].scope);
    hx_rule rules[] = {{"target", plan->target, false}, {"this plan", plan->chosen.tiers[tier].size_bytes, true}};
    hx_report_plot(report, &(hx_plot){title,
                                      {label, HX_UNIT_BYTES, true},
                                      {"hit rate", HX_UNIT_SHARE, false},
                                      series,
                                      HX_COUNT(series),
                                      rules,
                                      HX_COUNT(rules)});
}

static void add_sweep_row(hx_report *report, const hx_capacity_outcome *outcome, hx_site_tier tier)
{
    const hx_tier_load *load = &outcome->tiers[tier];
    hx_report_cell(report, "%s", AMOUNT(load->size_bytes, BYTES));
    hx_report_cell(report, "%s", hx_tier_is_underused(load) ? "?" : "");
    CELL(load->hit_rate, SHARE);
    for (size_t policy = 0; policy < HX_COMPARED_POLICIES; policy++)
        CELL(load->alone[policy], SHARE);
    CELL(outcome->hit_rate, SHARE);
    CELL(load->read.peak, BYTES_A_SECOND);
    CELL(load->written.peak, BYTES_A_SECOND);
    CELL(outcome->prefill.mean_s, SECONDS);
    if (tier >= HX_SITE_NVME)
        hx_report_cell(report, "%s, %s", AMOUNT(outcome->drives.count, NONE), hx_bound_name(outcome->drives.binding));
}

static void add_sweeps(hx_report *report, const hx_capacity_plan *plan)
{
    hx_report_heading(report, "Other sizes");
    hx_report_note(report, "One tier changes and the others stay, but NVMe and a pool stand in for each other. The "
                           "plan's size stands out, and '?' marks one that the trace is too short to judge.");
    for (hx_site_tier tier = 0; tier < HX_SITE_TIERS; tier++)
        plot_sweep(report, plan, tier);
    for (hx_site_tier tier = 0; tier < HX_SITE_TIERS; tier++) {
        const hx_sweep *sweep = &plan->sweeps[tier];
        char columns[160];
        snprintf(columns, sizeof columns,
                 "%s %s|<|hit rate|alone|LRU|optimum|all tiers|peak reads|peak writes|first token%s",
                 hx_site_tiers[tier].name, hx_site_tiers[tier].scope, tier >= HX_SITE_NVME ? "|<drives" : "");
        hx_report_table(report, columns);
        for (const hx_capacity_outcome *outcome = sweep->outcomes; outcome < sweep->outcomes + sweep->count;
             outcome++) {
            add_sweep_row(report, outcome, tier);
            if (outcome->tiers[tier].size_bytes == plan->chosen.tiers[tier].size_bytes)
                hx_report_mark_row(report);
        }
    }
}

static void add_assumptions(hx_report *report, const hx_site *site)
{
    if (site->nodes > 1)
        hx_report_note(report, "%s",
                       site->random_routing
                           ? "Requests go to nodes at random, so only the pool has what another node computed."
                           : "Each request goes to the node that has its context; see --routing random.");
    if (fabs(site->scale - 1) > 1e-3)
        hx_report_note(report, "The traffic is %s times the trace's, from that many more users who behave alike.",
                       AMOUNT(site->scale, NONE));
    hx_hardware_report(&site->hardware, report);
}

hx_status hx_capacity_report(const hx_capacity_answer *answer, hx_report **report_out)
{
    const hx_capacity_plan *plan = answer->plan;
    char title[2 * HX_HARDWARE_TEXT_BYTES];
    snprintf(title, sizeof title, "KV capacity for %.200s on %s", plan->site->model_name, plan->site->hardware.name);
    hx_report *report;
    HX_TRY(hx_report_create(title, &report));
    add_summary(report, answer);
    add_tiers(report, plan);
    add_smallest(report, plan);
    add_drives(report, plan);
    if (answer->bill)
        add_bill(report, answer->bill);
    add_first_token(report, plan);
    add_sweeps(report, plan);
    add_assumptions(report, plan->site);
    *report_out = report;
    return HX_OK;
}
