/* An engine over a tiny model and the test store, for programs that pytest runs as `PROGRAM cpu|cuda MODEL_DIR`. */
#ifndef HX_TESTS_ENGINE_RIG_H
#define HX_TESTS_ENGINE_RIG_H

#include "engine/sched/generation.h"
#include "tests/support/faulty_io.h"
#include "tests/support/test_store.h"

enum { BLOCK = HX_DEFAULT_BLOCK_TOKENS, RIG_TOKENS = 2048, MAX_GENERATED = 40, BATCH = 3, MAX_WAITING = 8 };

extern bool on_cpu;
extern hx_model_config config;
extern hx_namespace_spec spec;
extern hx_gpu *gpu;
extern hx_forward *forward;
extern hx_scheduler *scheduler;
extern uint32_t prompt[RIG_TOKENS]; /* random */
extern int64_t store_timeout_ms;    /* for the next engine; each test starts with the default */

/* False after printing the usage. */
bool read_arguments(int argc, char **argv);
int engine_teardown(void **state);
#define ENGINE_TEST(name) cmocka_unit_test_setup_teardown(name, store_test_setup, engine_teardown)

/* A budget of 0 gets a roomy default. */
#define TIER_OFF UINT64_MAX
void open_engine(hx_layout layout, uint32_t chunk, uint32_t threads, hx_store_options options);
void close_engine(void);
void evict_above(hx_tier level);

typedef struct answer {
    hx_outcome outcome;
    atomic_size_t count;
    uint32_t tokens[MAX_GENERATED];
    float *logits; /* the caller frees them */
} answer;

/* For the start of `prompt`. It fills `result`, and has no `on_end`. */
hx_request request_for(size_t prompt_tokens, size_t max_tokens, const char *salt, answer *result);
answer ask(size_t prompt_tokens, size_t max_tokens, const char *salt);
void assert_same_logits(const float *got, const float *want, size_t rows);
/* Asks again, and expects the same logits, with that many tokens from that tier. */
void expect_same(const answer *cold, size_t prompt_tokens, const char *salt, hx_tier level, size_t reused);

#endif
