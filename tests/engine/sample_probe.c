/* Draws from one row of logits with the seeds 0, 1, 2 and so on:
 *
 *   sample_probe DEVICE KERNELS LOGITS_FILE TOKENS_FILE PROMPT_TOKENS DRAWS \
 *       REPETITION PRESENCE FREQUENCY TEMPERATURE MIN_P TOP_K TOP_P TOP_LOGPROBS
 *
 * The files are arrays of float32 and uint32. It writes an hx_choice for each draw to standard output. */
#include "base/file.h"
#include "engine/sample/sampler.h"
#include "tests/gpu/rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ARGUMENTS = 15, BATCH = 16 };

static hx_sampling read_settings(char **words)
{
    return (hx_sampling){.repetition_penalty = strtof(words[0], NULL),
                         .presence_penalty = strtof(words[1], NULL),
                         .frequency_penalty = strtof(words[2], NULL),
                         .temperature = strtof(words[3], NULL),
                         .min_p = strtof(words[4], NULL),
                         .top_k = strtoul(words[5], NULL, 10),
                         .top_p = strtof(words[6], NULL),
                         .top_logprobs = strtoul(words[7], NULL, 10),
                         .logprobs = strcmp(words[7], "0") != 0};
}

int main(int argc, char **argv)
{
    if (argc != ARGUMENTS)
        return 2;
    rig on;
    hx_sampler *sampler;
    char *logits, *tokens;
    size_t logit_bytes, token_bytes, draws = strtoul(argv[6], NULL, 10);
    MUST(rig_open(&(hx_gpu_options){argv[1], 1, .kernels = strcmp(argv[2], "auto") != 0 ? argv[2] : NULL}, &on));
    MUST(hx_file_read(argv[3], HX_GIB, &logits, &logit_bytes));
    MUST(hx_file_read(argv[4], HX_GIB, &tokens, &token_bytes));
    MUST(hx_sampler_open(on.gpu, logit_bytes / sizeof(float), BATCH, &sampler));
    hx_sampler_request requests[BATCH] = {{.tokens = (uint32_t *)tokens,
                                           .token_count = token_bytes / sizeof(uint32_t),
                                           .prompt_tokens = strtoul(argv[5], NULL, 10),
                                           .logits = rig_put(&on, 0, logits, logit_bytes)}};
    hx_sampling settings[BATCH];
    for (size_t first = 0; first < draws; first += BATCH) {
        uint32_t count = HX_MIN(draws - first, BATCH);
        for (uint32_t i = 0; i < count; i++) {
            settings[i] = read_settings(argv + 7);
            settings[i].seed = first + i;
            requests[i] = requests[0];
            requests[i].id = i + 1;
            requests[i].sampling = &settings[i];
        }
        MUST(hx_sampler_queue(sampler, on.compute[0], requests, count));
        rig_finish(&on, 0);
        fwrite(hx_sampler_choices(sampler), sizeof(hx_choice), count, stdout);
    }
    hx_sampler_close(sampler);
    rig_close(&on);
    free(logits);
    free(tokens);
    return 0;
}
