#include "cli/bench/report.h"

#include "base/log.h"
#include "base/size.h"
#include "cli/common/output.h"

#define PURE_SHARE 0.99 /* of the bytes, for a figure to be one tier's */

static const char *const workload_names[] = {"contexts", "conversations"};

static const char *tier_of(const hx_bench_result *result)
{
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        if (result->served_by[tier] >= PURE_SHARE)
            return hx_tier_name(tier);
    return "mixed";
}

void hx_bench_announce(const hx_bench_plan *plan, size_t index)
{
    const hx_bench_case *job = &plan->cases[index];
    hx_log(HX_LOG_INFO, "%zu of %zu: %s, %s of %s in blocks of %s, %u client%s", index + 1, plan->count,
           hx_bench_path_name(job->path), hx_size_format(job->total_bytes).text, workload_names[job->workload],
           hx_size_format(job->block_bytes).text, job->clients, job->clients == 1 ? "" : "s");
}

void hx_bench_warn(const hx_bench_case *job)
{
    hx_tier tier = hx_bench_tier(job->path);
    if (job->result.served_by[tier] < PURE_SHARE)
        hx_log(HX_LOG_WARNING, "only %.0f%% of the bytes read came from the %s tier, so this get is not its figure%s",
               100 * job->result.served_by[tier], hx_tier_name(tier),
               tier == HX_DISK ? "; raise --total well above the server's memory" : "");
}

static void print_speed(const hx_bench_speed *speed, const hx_bench_speed *limit)
{
    printf(" |%6.2f %7.2f %7.2f", speed->gb_per_s, speed->p50_ms, speed->p99_ms);
    if (limit->bytes)
        printf(" %6.2f %4.0f%%", limit->gb_per_s, 100 * speed->gb_per_s / limit->gb_per_s);
    else
        printf(" %6s %5s", "-", "-");
}

static void print_row(const hx_bench_case *job)
{
    const hx_bench_result *result = &job->result;
    printf("%-6s %9s %9s %9s %3u", tier_of(result), hx_size_format(job->block_bytes).text,
           job->workload == HX_BENCH_CONTEXTS ? hx_size_format(job->context_bytes).text : "growing",
           hx_size_format(job->total_bytes).text, job->clients);
    print_speed(&result->get, &result->get_limit);
    print_speed(&result->put, &result->put_limit);
    if (job->path == HX_BENCH_DISK)
        printf(" %5.2fx%s", result->write_amplification, result->tier_full ? "" : "*");
    putchar('\n');
}

static void print_heading(const hx_bench_case *job)
{
    static const char *const titles[] = {"DRAM, through a shared buffer", "DRAM, over gRPC", "the disk tier",
                                         "device memory", "DRAM, over UCX"};
    printf("\n%s: %s%s%s\n", hx_bench_path_name(job->path), titles[job->path],
           job->result.limit ? "; the limit is " : "", job->result.limit ? job->result.limit : "");
    printf("%40s | %-34s | %s\n%-6s %9s %9s %9s %3s", "", "get", "put", "tier", "block", "context", "total", "N");
    for (int i = 0; i < 2; i++)
        printf(" |%6s %7s %7s %6s %5s", "GB/s", "p50 ms", "p99 ms", "limit", "of it");
    puts(job->path == HX_BENCH_DISK ? "  ampl." : "");
}

static void print_serial_costs(const hx_bench_plan *plan)
{
    printf("\nserial cost: nanoseconds under the server's lock for each block\n%15s %9s %3s | %7s %7s %7s\n", "path",
           "block", "N", "put", "lookup", "get");
    for (const hx_bench_case *job = plan->cases; job < plan->cases + plan->count; job++)
        printf("%15s %9s %3u | %7.0f %7.0f %7.0f\n", hx_bench_path_name(job->path),
               hx_size_format(job->block_bytes).text, job->clients, job->result.serial.put_ns,
               job->result.serial.lookup_ns, job->result.serial.get_ns);
}

void hx_bench_print_table(const hx_bench_plan *plan)
{
    bool disk = false, starred = false;
    for (size_t i = 0; i < plan->count; i++) {
        const hx_bench_case *job = &plan->cases[i];
        if (!i || job->path != job[-1].path)
            print_heading(job);
        print_row(job);
        disk |= job->path == HX_BENCH_DISK;
        starred |= job->path == HX_BENCH_DISK && !job->result.tier_full;
    }
    printf("\nN clients each move one context a request; p50 and p99 are a request's. Every byte read was verified.\n");
    if (disk)
        printf("ampl. is bytes written to the drive for each byte of blocks.%s\n",
               starred ? " *: the tier was not full." : "");
    print_serial_costs(plan);
}

static json_t *measured(double value)
{
    return value > 0 ? json_real(value) : json_null();
}

static void add_speed(json_t *row, const char *name, const hx_bench_speed *speed, const hx_bench_speed *limit)
{
    const struct {
        const char *suffix;
        json_t *value;
    } fields[] = {{"gb_per_s", json_real(speed->gb_per_s)},
                  {"p50_ms", json_real(speed->p50_ms)},
                  {"p99_ms", json_real(speed->p99_ms)},
                  {"limit_gb_per_s", measured(limit->gb_per_s)},
                  {"bytes", json_integer((json_int_t)speed->bytes)},
                  {"requests", json_integer((json_int_t)speed->requests)}};
    for (size_t i = 0; i < HX_COUNT(fields); i++) {
        char key[32];
        snprintf(key, sizeof key, "%s_%s", name, fields[i].suffix);
        json_object_set_new(row, key, fields[i].value);
    }
}

static json_t *case_json(const hx_bench_case *job)
{
    const hx_bench_result *result = &job->result;
    json_t *row = json_pack(
        "{ss ss sI si sI sI si ss s{sf sf sf} ss? so sb}", "path", hx_bench_path_name(job->path), "workload",
        workload_names[job->workload], "block_bytes", (json_int_t)job->block_bytes, "layers", (int)job->geometry.layers,
        "context_bytes", (json_int_t)job->context_bytes, "total_bytes", (json_int_t)job->total_bytes, "clients",
        (int)job->clients, "tier", tier_of(result), "served_by", "device", result->served_by[HX_DEVICE], "dram",
        result->served_by[HX_DRAM], "disk", result->served_by[HX_DISK], "limit", result->limit, "write_amplification",
        measured(result->write_amplification), "tier_full", result->tier_full);
    add_speed(row, "get", &result->get, &result->get_limit);
    add_speed(row, "put", &result->put, &result->put_limit);
    json_object_set_new(row, "lock_ns_per_block",
                        json_pack("{so so so}", "put", measured(result->serial.put_ns), "lookup",
                                  measured(result->serial.lookup_ns), "get", measured(result->serial.get_ns)));
    return row;
}

/* From the first case that the disk really served. */
static json_t *disk_json(const hx_bench_plan *plan, const hx_bench_target *target)
{
    for (const hx_bench_case *job = plan->cases; job < plan->cases + plan->count; job++) {
        const hx_bench_result *result = &job->result;
        if (job->path == HX_BENCH_DISK && result->served_by[HX_DISK] >= PURE_SHARE)
            return json_pack(
                "{so sf sf so so so}", "drives", target->drives ? json_integer(target->drives) : json_null(),
                "read_gb_per_s", result->get.gb_per_s, "write_gb_per_s", result->put.gb_per_s, "raw_read_gb_per_s",
                measured(result->get_limit.gb_per_s), "raw_write_gb_per_s", measured(result->put_limit.gb_per_s),
                "write_amplification", measured(result->write_amplification));
    }
    return json_null();
}

hx_status hx_bench_print_json(const hx_bench_plan *plan, const hx_bench_target *target)
{
    json_t *report = case_json(&plan->cases[0]), *cases = json_array();
    for (size_t i = 0; i < plan->count; i++)
        json_array_append_new(cases, case_json(&plan->cases[i]));
    json_object_set_new(report, "disk", disk_json(plan, target));
    json_object_set_new(report, "cases", cases);
    return hx_output_json(report);
}
