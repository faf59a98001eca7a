/* Every allocation that CUDA makes after the start fails in turn, on emulated GPUs: `PROGRAM cuda MODEL_DIR [all]`.
 * Without the last word it takes a sample of them. */
#include "tests/cuda/runtime/emulated.h"
#include "tests/engine/rig.h"

enum { SHORT = 20, LONG = 70, DEVICE_TOKENS = 4 * BLOCK, GENERATED = 3 };

static hx_layout layout;
static bool all;

static void start(void)
{
    open_engine(layout, 32, 0,
                (hx_store_options){.device_bytes = hx_sequence_device_bytes(&spec, layout, DEVICE_TOKENS),
                                   .disk_bytes = TIER_OFF});
}

/* It is sampled, recorded as a graph and written back to DRAM. A long one is streamed too. */
static bool is_answered(size_t length, const char *salt, answer *result)
{
    hx_request request = request_for(length, GENERATED, salt, result);
    request.sampling.logprobs = true;
    hx_status status = hx_generate(scheduler, &request, &result->outcome);
    require(status == HX_OK || (status == HX_NO_MEMORY && (strstr(hx_last_error(), "lower --d"))), "%s",
            hx_last_error());
    return status == HX_OK;
}

static bool is_right(size_t length, const char *salt, const answer *wanted)
{
    answer got;
    bool answered = is_answered(length, salt, &got);
    if (answered)
        assert_same_logits(got.logits, wanted->logits, GENERATED);
    free(got.logits);
    return answered;
}

static void fail_each_allocation(hx_layout given, size_t length, unsigned stride)
{
    answer wanted;
    layout = given;
    start();
    assert_true(is_answered(length, "", &wanted));
    unsigned failed = 0, survived = 0;
    for (unsigned place = 1;; place += stride) {
        start();
        hx_emulated_run_out(place);
        bool answered = is_right(length, "", &wanted);
        assert_ok(hx_store_flush(store, SOON));
        if (!hx_emulated_run_out(0))
            break;
        ++*(answered ? &survived : &failed);
        evict_above(HX_DRAM);
        require(is_right(length, "", &wanted), "after allocation %u: %s", place, hx_last_error());
    }
    print_message("%u requests failed, and %u went on\n", failed, survived);
    assert_true(failed > 0 && (survived > 0 || !all));
    free(wanted.logits);
}

TEST(on_one_gpu)
{
    fail_each_allocation((hx_layout){1, 1}, SHORT, all ? 1 : 3);
}

TEST(with_nccl_and_a_context_that_is_streamed)
{
    fail_each_allocation((hx_layout){2, 1}, LONG, all ? 1 : 17);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {ENGINE_TEST(on_one_gpu), ENGINE_TEST(with_nccl_and_a_context_that_is_streamed)};
    all = argc == 4;
    return read_arguments(argc - all, argv) ? cmocka_run_group_tests(tests, NULL, NULL) : 2;
}
