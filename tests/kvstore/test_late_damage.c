/* A lease over two loads, of which the first fails its last layer while the caller sleeps on the second. */
#include "tests/support/faulty_io.h"
#include "tests/support/test_store.h"

#include <fcntl.h>
#include <semaphore.h>
#include <unistd.h>

static _Thread_local bool oversleep;

int real_wait(sem_t *wake, clockid_t clock, const struct timespec *until) __asm__("__real_sem_clockwait");
int late_wait(sem_t *wake, clockid_t clock, const struct timespec *until) __asm__("__wrap_sem_clockwait");

/* Wakes only once every load has ended. */
int late_wait(sem_t *wake, clockid_t clock, const struct timespec *until)
{
    if (oversleep) {
        oversleep = false;
        block_reads = IO_WORKS;
        assert_ok(hx_store_flush(store, SOON));
    }
    return real_wait(wake, clock, until);
}

TEST(a_block_that_fails_after_its_first_layer_was_awaited_is_not_served)
{
    enum { BLOCKS = 16, HEADER_BYTES = 4096, STRIPE_BYTES = BLOCKS * BLOCK_BYTES / LAYERS };
    hx_lease *first, *both;
    size_t ready;
    reopen((hx_store_options){.dram_bytes = 8 * HX_MIB, .disk_bytes = 16 * HX_MIB, .no_io_uring = true});
    put_durably((context){1, BLOCKS});
    hx_store_evict_all(store, HX_DRAM);
    int fd = open(data_file("blocks.dat").text, O_WRONLY);
    assert_ok(hx_file_write_at(fd, "blocks.dat", "damage", 6, HEADER_BYTES + (LAYERS - 1) * STRIPE_BYTES));
    close(fd);

    hx_chain *chain = chain_of((context){1, BLOCKS});
    spared_read_bytes = STRIPE_BYTES / 2;
    block_reads = IO_STALLS;
    assert_ok(hx_lease_start(chain, 0, 1, SOON, &first));
    assert_ok(hx_lease_wait_layer(first, 0, SOON, &ready));
    assert_ok(hx_lease_start(chain, 0, BLOCKS, SOON, &both));
    oversleep = true;
    assert_ok(hx_lease_wait_layer(both, 0, SOON, &ready));
    assert_false(oversleep);
    assert_ok(hx_lease_wait(both, SOON, &ready));
    hx_lease_release(first);
    hx_lease_release(both);
    hx_chain_free(chain);
    assert_int_equal(ready, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {STORE_TEST(a_block_that_fails_after_its_first_layer_was_awaited_is_not_served)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
