/* What the module reports of the emulated GPUs, and the failures that leave them in use. */
#include "base/arith.h"
#include "gpu/gpu.h"
#include "tests/support/check.h"

TEST(cards_are_listed)
{
    hx_gpu_survey survey;
    assert_ok(hx_gpu_find("auto", &survey));
    assert_string_equal(survey.backend, "cuda");
    assert_int_equal(survey.card_count, 4);
    assert_int_equal(survey.cards[2].ordinal, 2);
    assert_string_equal(survey.cards[2].name, "Emulated GPU");
    assert_string_equal(survey.cards[2].pci_bus_id, "0000:28:00.0");
    assert_int_equal(survey.cards[2].memory_bytes, HX_GIB);
    assert_ok(hx_gpu_find("cpu", &survey));
    assert_string_equal(survey.backend, "cpu");
    assert_int_equal(survey.card_count, 0);
}

TEST(ranks_go_where_they_are_placed)
{
    hx_gpu *gpu;
    void *memory;
    hx_place places[] = {{3, 1}, {1, 0}, {3, 1}};
    hx_gpu_options options = {.backend = "cuda", .devices = HX_COUNT(places), .places = places};
    assert_ok(hx_gpu_open(&options, &gpu));
    assert_string_equal(hx_gpu_describe(gpu), "cuda (3 ranks on 2 x Emulated GPU)");
    assert_int_equal(hx_gpu_numa_node(gpu, 1), 0);
    assert_int_equal(hx_gpu_numa_node(gpu, 2), 1);

    assert_fails(hx_gpu_alloc(gpu, 2, 2 * HX_GIB, &memory), HX_NO_MEMORY, "GPU 3 has no room");
    assert_ok(hx_gpu_alloc(gpu, 2, HX_MIB, &memory));
    hx_gpu_free(gpu, 2, memory, HX_MIB);
    hx_gpu_close(gpu);

    places[1].gpu = 4;
    assert_fails(hx_gpu_open(&options, &gpu), HX_INVALID, "rank 1 is placed on GPU 4");
}

TEST(coherence_comes_from_the_device)
{
    for (int coherent = 0; coherent < 2; coherent++) {
        hx_gpu *gpu;
        setenv("EMULATED_COHERENT", coherent ? "1" : "0", 1);
        assert_ok(hx_gpu_open(&(hx_gpu_options){.devices = 2}, &gpu));
        assert_int_equal(hx_gpu_is_coherent(gpu), coherent);
        hx_gpu_close(gpu);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(cards_are_listed),
                                       cmocka_unit_test(ranks_go_where_they_are_placed),
                                       cmocka_unit_test(coherence_comes_from_the_device)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
