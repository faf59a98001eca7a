/* What the emulator has been asked to do so far. Read it while no other thread calls CUDA. */
#ifndef HX_TESTS_CUDA_RUNTIME_COUNTS_H
#define HX_TESTS_CUDA_RUNTIME_COUNTS_H

#include <stddef.h>

typedef struct hx_emulated_tally {
    size_t launches; /* of kernels, captured or not */
    size_t recordings;
    size_t replays;
} hx_emulated_tally;

extern hx_emulated_tally hx_emulated_counts;

#endif
