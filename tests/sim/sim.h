/* One run of the simulator: lives of the real store, each of random calls in some weather, and each ended by a stop, a
 * kill or a power cut. docs/internals/testing.md says what it checks. All on the main thread. */
#ifndef HX_TESTS_SIM_SIM_H
#define HX_TESTS_SIM_SIM_H

#include "tests/sim/model.h"

typedef struct simulation {
    uint64_t random; /* for the calls alone, so that they do not depend on the store's answers */
    hx_path root;
    hx_store_options options;
    uint32_t version;   /* of the latest put */
    uint64_t evictions; /* that the model has been told of */
} simulation;

extern simulation sim;

static inline uint32_t choose(size_t below)
{
    require(below, "there is nothing to choose from");
    return (uint32_t)(test_random(&sim.random) % below);
}

/* Adds a line to what is shown on a failure. */
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* actions.c */
/* Makes one random call, or a few that belong together, and notes what it promised. */
void act(void);
void release_held_lease(void);

/* restart.c */
/* Whether any I/O has failed or been damaged since the store was opened. */
bool has_suffered(void);
void set_weather(unsigned mishaps);
/* Tells the model of evictions and damage. */
void observe(void);
void choose_options(void);
/* With `mishaps`, as bits, for its first try. */
void start_store(unsigned mishaps);
/* Checks that no lease or pin is left. */
void stop_store(void);
/* Checks every promise, in calm weather. */
void audit(void);

#endif
