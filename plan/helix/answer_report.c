#include "base/arith.h"
#include "plan/cost/range.h"
#include "plan/hardware/family.h"
#include "plan/hardware/hardware_report.h"
#include "plan/helix/answer.h"

#include <limits.h>
#include <math.h>
#include <string.h>

#define AMOUNT(value, unit) hx_amount((value), HX_UNIT_##unit).text
#define CANDIDATE_COLUMNS "<layout|replicas|batch|<weights, KV|tok/s/user|tok/s/GPU|<beyond|<note"
#define SAFE_IN_A_SHELL "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-"

enum { FRONTIER_ROWS = 10 };

const hx_key_and_label hx_strategy_names[HX_STRATEGIES] = {
    {"tensor", "tensor"},       {"pipeline", "pipeline"}, {"data_parallel", "DP attention"},
    {"plain_kvp", "plain KVP"}, {"helix", "Helix"},       {"helix_hop_b", "Helix + HOP-B"}};
const hx_key_and_label hx_step_part_names[HX_STEP_PARTS] = {
    {"attention", "attention"}, {"projections", "projections"}, {"ffn", "FFN"},
    {"exchange", "exchange"},   {"collectives", "collectives"}, {"other", "other"},
    {"offload", "offload"}};

static const char *strategy_label(const hx_frontier_point *candidate)
{
    return hx_strategy_names[hx_sharding_strategy(&candidate->step.sharding)].label;
}

static const char *plural(double count)
{
    return count == 1 ? "" : "s";
}

/* Each HX_BEYOND bit has a letter, for tables. */
static void add_letters(unsigned beyond, hx_report *report)
{
    char letters[sizeof beyond * CHAR_BIT] = "-", *end = letters;
    for (unsigned place = 0; 1U << place < HX_BEYOND_END; place++)
        if (beyond >> place & 1)
            *end++ = (char)('a' + place);
    hx_report_cell(report, "%s", letters);
}

typedef struct reasons {
    char text[1024];
} reasons;

static reasons list_reasons(unsigned beyond)
{
    reasons out = {""};
    for (unsigned place = 0; 1U << place < HX_BEYOND_END; place++) {
        size_t used = strlen(out.text);
        if (beyond >> place & 1)
            snprintf(out.text + used, sizeof out.text - used, "%s(%c) %s", used ? "; " : "", 'a' + place,
                     hx_beyond_reason(1U << place));
    }
    return out;
}

static void add_candidate(const hx_helix_answer *answer, const hx_frontier_point *candidate, hx_report *report)
{
    const hx_step_estimate *step = &candidate->step;
    bool late = step->seconds > answer->search->limit_s, offloads = step->offloaded_bytes > 0;
    hx_report_cell(report, "%s", hx_sharding_format(&step->sharding).text);
    hx_report_cell(report, "%u", candidate->replicas);
    hx_report_cell(report, "%u", step->batch);
    hx_report_cell(report, "%s, %s", hx_precision_name(step->sharding.weights), hx_precision_name(step->sharding.kv));
    hx_report_cell(report, "%s", AMOUNT(1 / step->seconds, NONE));
    hx_report_cell(report, "%s", AMOUNT(candidate->tokens_per_gpu_s, NONE));
    add_letters(step->beyond | answer->hardware_beyond, report);
    hx_report_cell(report, "%s%s%s", late ? "too slow" : "", late && offloads ? ", " : "", offloads ? "offloads" : "");
}

static bool is_same(const hx_frontier_point *a, const hx_frontier_point *b)
{
    return a->replicas == b->replicas && a->step.seconds == b->step.seconds &&
           a->tokens_per_gpu_s == b->tokens_per_gpu_s;
}

static void add_question(const hx_helix_answer *answer, hx_report *report)
{
    const hx_search *search = answer->search;
    const hx_model_shape *model = search->load.model;
    hx_report_text(
        report,
        "Decoding with %s tokens of context, and at most %s between a user's tokens, on %s. The model has %.3g "
        "billion parameters, and a request's KV takes %s in 16 bits.%s",
        AMOUNT(search->load.context, NONE), AMOUNT(search->limit_s, SECONDS),
        answer->network ? answer->network : "the hardware's own network", model->parameters / 1e9,
        AMOUNT(search->load.context * hx_model_kv_bytes_per_token(model, HX_PLAN_BF16), BYTES),
        search->kvp || search->tpa || search->ep || search->batch
            ? " Only layouts with the given --kvp, --tpa, --ep or --batch were tried."
            : "");
    if (search->load.context > model->config.max_positions)
        hx_report_warning(report, "The context is longer than the config's max_position_embeddings, %s.",
                          AMOUNT(model->config.max_positions, NONE));
}

static void add_best(const hx_helix_answer *answer, hx_report *report)
{
    const hx_frontier_point *best = &answer->result->best;
    const hx_step_estimate *step = &best->step;
    uint32_t size = step->sharding.pp * hx_stage_gpus(&step->sharding),
             idle = answer->search->gpus - best->replicas * size;
    bool within = step->seconds <= answer->search->limit_s;
    hx_report_heading(report, within ? "Best layout within the limit" : "Fastest layout");
    if (!within)
        hx_report_warning(report, "No layout meets --max-latency %s.", AMOUNT(answer->search->limit_s, SECONDS));
    hx_report_figure(report, "layout", hx_sharding_format(&step->sharding).text, "%s, with %s weights and %s KV",
                     strategy_label(best), hx_precision_name(step->sharding.weights),
                     hx_precision_name(step->sharding.kv));
    hx_report_figure(report, "tokens/s a user", AMOUNT(1 / step->seconds, NONE), "%s between tokens",
                     AMOUNT(step->seconds, SECONDS));
    hx_report_figure(report, "tokens/s a GPU", AMOUNT(best->tokens_per_gpu_s, NONE), "%s in all",
                     AMOUNT(best->tokens_per_gpu_s * answer->search->gpus, NONE));
    hx_report_figure(report, "requests at once", AMOUNT((double)best->replicas * step->batch, NONE),
                     "%u replica%s of %u GPU%s, with a batch of %u", best->replicas, plural(best->replicas), size,
                     plural(size), step->batch);
    hx_report_figure(report, "HBM used a GPU",
                     AMOUNT(step->weight_bytes + step->kv_bytes - step->offloaded_bytes, BYTES), "%s of it weights",
                     AMOUNT(step->weight_bytes, BYTES));
    if (step->offloaded_bytes > 0)
        hx_report_text(report, "Each GPU also reads %s of KV from host DRAM in every step.",
                       AMOUNT(step->offloaded_bytes, BYTES));
    if (idle)
        hx_report_text(report, "That leaves %u GPU%s idle, which tokens/s a GPU counts.", idle, plural(idle));
    if (step->sharding.weights < answer->search->load.model->released || step->sharding.kv == HX_PLAN_FP4)
        hx_report_note(
            report,
            "Quantising costs accuracy, which this does not predict; --precision and --kv-dtype fix the formats.");
}

static void add_beyond(const hx_helix_answer *answer, hx_report *report)
{
    unsigned beyond = answer->result->best.step.beyond | answer->hardware_beyond;
    if (beyond)
        hx_report_warning(report, "This lies beyond the measured range: %s.", list_reasons(beyond).text);
}

static void add_command(const hx_helix_answer *answer, hx_report *report)
{
    const hx_workload *load = &answer->search->load;
    const hx_frontier_point *found = &answer->result->best_runnable;
    const char *lacks = hx_engine_lacks(load, &answer->result->best.step), *model = answer->model_argument;
    hx_report_heading(report, "With helixkv serve");
    if (!found->replicas) {
        hx_report_text(report,
                       "The engine runs none of the layouts that were tried and fit; for the best one it lacks %s.",
                       lacks);
        return;
    }
    if (lacks) {
        hx_report_text(report, "The engine lacks %s. The best layout that it can run:", lacks);
        hx_report_table(report, CANDIDATE_COLUMNS);
        add_candidate(answer, found, report);
    }
    hx_report_command(report, "helixkv serve --model %s %s",
                      model && !model[strspn(model, SAFE_IN_A_SHELL)] ? model : "MODEL",
                      hx_serve_flags_format(load, &found->step).text);
    double nodes = ceil(hx_stage_gpus(&found->step.sharding) / load->hardware->node_gpus);
    if (nodes > 1)
        hx_report_text(report, "A replica spans %.0f nodes, so start that under mpirun with one process on each.",
                       nodes);
    hx_report_note(report, "The times are not those of helixkv's own kernels, but of %s.",
                   load->hardware->kernels->ideal ? "ideal ones" : "TensorRT-LLM's and NCCL's");
}

/* The best point, and others about evenly apart in the logarithm of their latency. */
static hx_status add_frontier(const hx_helix_answer *answer, hx_report *report)
{
    const hx_frontier *frontier = &answer->result->frontier;
    double span = frontier->points[frontier->count - 1].step.seconds / frontier->points[0].step.seconds, next_s = 0;
    hx_report_heading(report, "Frontier");
    HX_TRY(hx_helix_plot_frontiers(answer, report));
    hx_helix_plot_time(answer, report);
    hx_report_table(report, "<strategy|" CANDIDATE_COLUMNS);
    for (size_t i = 0; i < frontier->count; i++) {
        const hx_frontier_point *point = &frontier->points[i];
        bool is_best = is_same(point, &answer->result->best);
        if (point->step.seconds < next_s && !is_best && i + 1 < frontier->count)
            continue;
        next_s = point->step.seconds * pow(span, 1.0 / FRONTIER_ROWS);
        hx_report_cell(report, "%s", strategy_label(point));
        add_candidate(answer, point, report);
        if (is_best)
            hx_report_mark_row(report);
    }
    hx_report_note(report, "The frontier has %zu point%s, of %s that were tried; --json has them all.", frontier->count,
                   plural((double)frontier->count), AMOUNT((double)answer->result->tried, NONE));
    return HX_OK;
}

static void add_strategies(const hx_helix_answer *answer, hx_report *report)
{
    const hx_frontier_point *bests = answer->result->strategy_bests;
    hx_report_heading(report, "Best of each strategy");
    hx_report_table(report, "<strategy|" CANDIDATE_COLUMNS);
    for (const hx_frontier_point *best = bests; best < bests + HX_STRATEGIES; best++) {
        if (!best->replicas)
            continue;
        hx_report_cell(report, "%s", strategy_label(best));
        add_candidate(answer, best, report);
    }
    char columns[256] = "<strategy";
    for (hx_step_part part = 0; part < HX_STEP_PARTS; part++)
        snprintf(columns + strlen(columns), sizeof columns - strlen(columns), "|%s%s", hx_step_part_names[part].label,
                 part + 1 == HX_STEP_PARTS ? "|step" : "");
    hx_report_heading(report, "Where their time goes, in ms");
    hx_report_table(report, columns);
    for (const hx_frontier_point *best = bests; best < bests + HX_STRATEGIES; best++) {
        if (!best->replicas)
            continue;
        hx_report_cell(report, "%s", strategy_label(best));
        for (hx_step_part part = 0; part <= HX_STEP_PARTS; part++)
            hx_report_cell(report, "%.2f", 1e3 * (part < HX_STEP_PARTS ? best->step.part_s[part] : best->step.seconds));
    }
}

static void add_formats(const hx_helix_answer *answer, hx_report *report)
{
    const hx_format_result *formats = answer->result->formats, *end = formats + answer->result->format_count;
    if (answer->result->format_count > 1) {
        hx_report_heading(report, "Best of each format");
        hx_report_table(report, "<strategy|" CANDIDATE_COLUMNS);
    }
    for (const hx_format_result *format = formats; format < end && end - formats > 1; format++) {
        if (!format->best.replicas)
            continue;
        hx_report_cell(report, "%s", strategy_label(&format->best));
        add_candidate(answer, &format->best, report);
    }
    for (const hx_format_result *format = formats; format < end; format++)
        if (format->outgrows_hbm)
            hx_report_text(report, "With %s weights and %s KV, the model %s: it needs %s %u GPUs%s.",
                           hx_precision_name(format->weights), hx_precision_name(format->kv),
                           format->best.replicas ? "fits only with KV in host DRAM" : "does not fit",
                           format->gpus_needed ? "at least" : "more than",
                           format->gpus_needed ? format->gpus_needed : HX_MAX_REPLICA_GPUS,
                           format->best.replicas ? " to stay in HBM" : "");
}

static void add_networks(const hx_helix_answer *answer, hx_report *report)
{
    if (!answer->network_count)
        return;
    hx_report_heading(report, "On other networks");
    hx_report_table(report, "<network|<choice|" CANDIDATE_COLUMNS);
    for (const hx_network_result *each = answer->networks; each < answer->networks + answer->network_count; each++) {
        for (int fastest = 0; fastest < 2 && each->best.replicas; fastest++) {
            hx_report_cell(report, "%s", fastest ? "" : each->name);
            hx_report_cell(report, fastest ? "fastest" : "best");
            add_candidate(answer, fastest ? &each->fastest : &each->best, report);
        }
    }
    hx_report_note(report, "These networks were not timed; their figures are those of arXiv 2506.15006.");
}

hx_status hx_helix_report(const hx_helix_answer *answer, hx_report **report_out)
{
    const hx_hardware *hardware = answer->search->load.hardware;
    char title[2 * HX_HARDWARE_TEXT_BYTES];
    snprintf(title, sizeof title, "Sharding %.200s on %u x %s", answer->model_name, answer->search->gpus,
             hardware->name);
    hx_report *report;
    HX_TRY(hx_report_create(title, &report));
    add_question(answer, report);
    add_best(answer, report);
    add_beyond(answer, report);
    add_command(answer, report);
    hx_status status = add_frontier(answer, report);
    if (status != HX_OK) {
        hx_report_free(report);
        return status;
    }
    add_strategies(answer, report);
    add_formats(answer, report);
    add_networks(answer, report);
    hx_report_note(report, "The 'beyond' columns say how a prediction lies beyond the measured range: %s.",
                   list_reasons(HX_BEYOND_END - 1).text);
    hx_hardware_report(hardware, report);
    *report_out = report;
    return HX_OK;
}
