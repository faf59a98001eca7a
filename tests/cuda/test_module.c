/* What the module reports of the emulated GPUs, and the failures that leave them in use. */
#include "base/arith.h"
#include "gpu/device/backend.h"
#include "gpu/device/pages.h"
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

/* Unlike hx_gpu_host_alloc, this leaves the range reserved after a failure. */
static hx_status pin(hx_gpu *gpu, char *memory, size_t bytes)
{
    return gpu->backend->pin(gpu, memory, bytes);
}

TEST(a_large_tier_is_pinned_in_pieces_that_copies_may_cross)
{
    enum { BYTES = 1 << 20 };
    const size_t tier_bytes = 600 * HX_GIB;
    hx_gpu *gpu;
    hx_stream *stream;
    char *tier, *on_device;
    assert_ok(hx_gpu_open(&(hx_gpu_options){.devices = 1}, &gpu));
    assert_ok(hx_pages_map(tier_bytes, (void **)&tier));
    setenv("EMULATED_PINNABLE_GIB", "300", 1);
    assert_fails(pin(gpu, tier, tier_bytes), HX_NO_MEMORY, "cannot pin 600 GiB");
    unsetenv("EMULATED_PINNABLE_GIB");
    assert_ok(pin(gpu, tier, tier_bytes)); /* which is refused if any piece was left registered */

    assert_ok(hx_gpu_alloc(gpu, 0, BYTES, (void **)&on_device));
    char *boundary = tier + 520 * HX_GIB - (uintptr_t)tier % HX_GIB;
    for (size_t bytes = 1000; bytes <= BYTES; bytes *= 1000) { /* by a kernel, and then by the copy engines */
        char *from = boundary - bytes / 3, *to = boundary + HX_GIB - bytes / 2;
        for (size_t i = 0; i < bytes; i++)
            from[i] = (char)hx_mix(i + bytes);
        assert_ok(hx_stream_open(gpu, 0, HX_TRANSFER_STREAM, &stream));
        assert_ok(hx_stream_copy(stream, &(hx_copy){on_device, from, bytes}, 1));
        assert_ok(hx_stream_copy(stream, &(hx_copy){to, on_device, bytes}, 1));
        hx_stream_close(stream);
        assert_memory_equal(to, from, bytes);
    }
    hx_gpu_free(gpu, 0, on_device, BYTES);
    gpu->backend->unpin(gpu, tier, tier_bytes);
    assert_ok(pin(gpu, tier, tier_bytes));
    hx_gpu_host_free(gpu, tier, tier_bytes);
    hx_gpu_close(gpu);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(cards_are_listed),
                                       cmocka_unit_test(ranks_go_where_they_are_placed),
                                       cmocka_unit_test(coherence_comes_from_the_device),
                                       cmocka_unit_test(a_large_tier_is_pinned_in_pieces_that_copies_may_cross)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
