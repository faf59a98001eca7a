/* The cost of a decode step against the Helix paper's formulas, and the search against trying everything. */
#include "base/arith.h"
#include "plan/cost/kernels.h"
#include "plan/hardware/family.h"
#include "plan/helix/search.h"
#include "tests/support/check.h"

#include <math.h>

#define assert_near(value, expected, tolerance)                                                                        \
    require(fabs((value) - (expected)) <= (tolerance), "%s is %g, not %g", #value, (double)(value), (double)(expected))

/* The layer of the paper's roofline. */
static const hx_model_shape paper_model = {.config = {.layers = 12,
                                                      .hidden = 16384,
                                                      .ffn = 65536,
                                                      .heads = 128,
                                                      .kv_heads = 8,
                                                      .head_dim = 128,
                                                      .value_dim = 128,
                                                      .vocab = 1024},
                                           .released = HX_PLAN_BF16};

static hx_hardware gpu_with(const char *preset, const char *kernels)
{
    hx_hardware gpu;
    assert_ok(hx_hardware_preset(preset, &gpu));
    assert_ok(hx_kernel_family_find(kernels, &gpu.kernels));
    return gpu;
}

static hx_sharding helix(uint32_t tpa, uint32_t kvp)
{
    return (hx_sharding){1, 1, kvp, tpa, kvp * tpa, kvp * tpa, 1, 1, HX_PLAN_FP4, HX_PLAN_FP4};
}

TEST(a_layer_reads_what_the_papers_roofline_table_says)
{
    static const struct {
        uint32_t tpa, kvp, tpf;
        double kv_us, weights_us;
    } rows[] = {{1, 1, 1, 1024, 236.98}, {8, 1, 8, 128, 29.62}, {64, 1, 64, 128, 3.93}, {8, 8, 64, 16, 7.60}};
    hx_hardware gpu = gpu_with("gb200", "ideal"); /* 8,000 GB/s */
    for (size_t i = 0; i < HX_COUNT(rows); i++) {
        hx_sharding sharding = helix(rows[i].tpa, rows[i].kvp);
        sharding.ffn_ways = rows[i].tpf;
        sharding.output_ways = rows[i].tpa; /* as in the paper's formula */
        hx_step_work work = hx_layer_work(&(hx_workload){&paper_model, &gpu, 1e6}, &sharding, 8, false);
        assert_near(work.part_s[HX_PART_ATTENTION] * 1e6, rows[i].kv_us, 0.005);
        assert_near(work.weights_read * 0.5 / 8e12 * 1e6, rows[i].weights_us, 0.005);
        /* The planner's time also counts FP4's scales, an eighth more, and the activations. */
        double weights_us = (work.part_s[HX_PART_PROJECTIONS] + work.part_s[HX_PART_FFN]) * 1e6;
        assert_near(weights_us / 1.125, rows[i].weights_us, 0.03 * rows[i].weights_us);
    }
}

TEST(helix_splits_the_output_projection_over_all_ranks)
{
    hx_hardware gpu = gpu_with("gb200", "ideal");
    hx_sharding sharding = helix(8, 8);
    hx_step_work work = hx_layer_work(&(hx_workload){&paper_model, &gpu, 1e6}, &sharding, 8, false);
    assert_near(work.weights_read, 16384.0 * ((16 + 2) * 128 + 2 * 128 + 3 * 1024), 0);
}

/* The paper's example: 8 requests with c = 2 and x = 1.2 take 25.6, and with HOP-B 17.2. */
TEST(hop_b_hides_the_shorter_of_attention_and_exchange)
{
    static const double cases[][3] = {{1.2, 25.6, 17.2}, {3, 40, 26}};
    for (size_t i = 0; i < HX_COUNT(cases); i++) {
        hx_hardware gpu = gpu_with("gb200", "ideal");
        gpu.scale_up.bytes_per_s = 16 * (128 * 2 + 8) * 7.0 / 8 / (cases[i][0] * 1e-6);
        hx_sharding sharding = helix(8, 8);
        for (sharding.micro_batches = 1; sharding.micro_batches <= 8; sharding.micro_batches *= 8) {
            hx_step_work work = hx_layer_work(&(hx_workload){&paper_model, &gpu, 1e6}, &sharding, 8, false);
            double us = (work.part_s[HX_PART_ATTENTION] + work.part_s[HX_PART_EXCHANGE]) * 1e6;
            assert_near(us, cases[i][sharding.micro_batches > 1 ? 2 : 1], 1e-6);
        }
    }
}

TEST(mla_costs_484_flop_for_each_fp8_byte)
{
    hx_hardware gpu = gpu_with("h200", "ideal"); /* which turns compute-bound at 412 */
    hx_attention_shape shape = {1, 1e6, 128, 1, 576, 512, true, HX_PLAN_FP8, false};
    assert_near(hx_attention_s(&gpu, &shape) * 1.978e15 / 576e6, 484, 0.5);
}

TEST(collectives_cross_domains_with_a_share_of_their_bytes)
{
    hx_hardware gpu = gpu_with("h100", "ideal");
    assert_ok(hx_hardware_use_network(&gpu, "TwoTier-HBD8"));
    double near = 450e9 * 0.65, far = 50e9 * 0.9, inside_s = 10e-6 + 2 * 1e8 * 7 / 8 / near;
    assert_near(hx_collective_s(&gpu, &(hx_collective_shape){HX_ALL_REDUCE, 8, 1, 1e8}), inside_s, 1e-12);
    assert_near(hx_collective_s(&gpu, &(hx_collective_shape){HX_ALL_REDUCE, 32, 1, 1e8}),
                inside_s + 20e-6 + 2 * 1e8 / 8 * 3 / 4 / far, 1e-12);
    assert_near(hx_collective_s(&gpu, &(hx_collective_shape){HX_ALL_TO_ALL, 4, 8, 1e8}), 20e-6 + 1e8 * 3 / 4 / far,
                1e-12);
}

TEST(a_pipeline_keeps_a_requests_latency_and_shares_out_memory)
{
    hx_hardware gpu = gpu_with("gb200", "ideal");
    hx_workload load = {&paper_model, &gpu, 1e5};
    hx_sharding one = helix(1, 1), four = one;
    four.pp = 4;
    hx_step_estimate whole = hx_step_cost(&load, &one, 2), staged = hx_step_cost(&load, &four, 8);
    assert_near(staged.seconds, whole.seconds, 0.01 * whole.seconds);
    assert_near(staged.kv_bytes, whole.kv_bytes, 1);
    assert_near(staged.weight_bytes, whole.weight_bytes / 4, 0.01 * staged.weight_bytes);
}

typedef struct exhaustive {
    const hx_search *search;
    double most;
} exhaustive;

static void try_every_batch(void *context, const hx_sharding *sharding)
{
    exhaustive *all = context;
    uint32_t gpus = sharding->pp * hx_stage_gpus(sharding);
    for (uint32_t batch = sharding->micro_batches; batch <= 400; batch++) {
        hx_step_estimate step = hx_step_cost(&all->search->load, sharding, batch);
        if (step.fits && step.seconds <= all->search->limit_s)
            all->most = fmax(all->most, batch / step.seconds / gpus);
    }
}

TEST(the_search_finds_the_best_of_every_batch_size)
{
    static const double limits_s[] = {0.004, 0.01, 0.03, 0.1};
    hx_hardware gpu = gpu_with("h200", "hopper");
    for (size_t i = 0; i < HX_COUNT(limits_s); i++) {
        hx_search search = {{&paper_model, &gpu, 2e5}, 8, limits_s[i], HX_PLAN_FP8, HX_PLAN_FP8, 0, 0, 0, 0};
        hx_search_result result;
        exhaustive all = {.search = &search};
        assert_ok(hx_search_run(&search, &result));
        for (uint32_t gpus = 1; gpus <= 8; gpus *= 2)
            hx_shardings_visit(&paper_model, gpus, &(hx_sharding){.weights = HX_PLAN_FP8, .kv = HX_PLAN_FP8},
                               try_every_batch, &all);
        assert_true(result.best.step.seconds <= limits_s[i]);
        assert_near(result.best.tokens_per_gpu_s, all.most, 0.005 * all.most);
        hx_search_result_free(&result);
    }
}

TEST(a_frontier_holds_just_the_points_that_none_beats)
{
    hx_frontier_point all[300] = {0};
    hx_frontier frontier = {0};
    uint64_t seed = 1;
    for (size_t i = 0; i < HX_COUNT(all); i++) {
        all[i].step.seconds = (double)(test_random(&seed) % 100);
        all[i].tokens_per_gpu_s = all[i].step.seconds + (double)(test_random(&seed) % 5);
        all[i].replicas = (uint32_t)i;
        assert_ok(hx_frontier_add(&frontier, &all[i]));
    }
    for (size_t i = 0; i < HX_COUNT(all); i++) {
        bool beaten = false, held = false;
        for (size_t j = 0; j < HX_COUNT(all); j++) {
            double sooner = all[i].step.seconds - all[j].step.seconds,
                   more = all[j].tokens_per_gpu_s - all[i].tokens_per_gpu_s;
            beaten |= sooner >= 0 && more >= 0 && (sooner + more > 0 || j < i);
        }
        for (size_t j = 0; j < frontier.count; j++)
            held |= frontier.points[j].replicas == i;
        assert_true(held != beaten);
    }
    free(frontier.points);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_layer_reads_what_the_papers_roofline_table_says),
        cmocka_unit_test(helix_splits_the_output_projection_over_all_ranks),
        cmocka_unit_test(hop_b_hides_the_shorter_of_attention_and_exchange),
        cmocka_unit_test(mla_costs_484_flop_for_each_fp8_byte),
        cmocka_unit_test(collectives_cross_domains_with_a_share_of_their_bytes),
        cmocka_unit_test(a_pipeline_keeps_a_requests_latency_and_shares_out_memory),
        cmocka_unit_test(the_search_finds_the_best_of_every_batch_size),
        cmocka_unit_test(a_frontier_holds_just_the_points_that_none_beats),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
