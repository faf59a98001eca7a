#include "cli/model/demo_stage.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/common/child.h"
#include "helixkv/client.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum { TIMEOUT_MS = 120000 };

static hx_status open_engine(hx_demo *demo, hx_layout layout, hx_runtime *runtime)
{
    size_t tokens = demo->prompt_tokens + HX_DEMO_TOKENS;
    uint64_t bytes = hx_model_device_bytes(&demo->model, (hx_layout){1, 1}, tokens);
    hx_store_options budgets = {.layout = layout,
                                .device_bytes = hx_model_device_bytes(&demo->model, layout, tokens),
                                .dram_bytes = bytes,
                                .disk_bytes = 2 * bytes + 8 * HX_MIB,
                                .data_dirs = {demo->data_dir.text}};
    HX_TRY(hx_runtime_open(demo->options, &demo->model, &budgets, runtime));
    return hx_runtime_load(demo->options, &demo->model, &budgets, false, runtime);
}

static bool keep_token(void *context, const hx_choice *choice, const float *logits)
{
    (void)logits;
    hx_demo_result *result = context;
    result->tokens[result->count++] = choice->chosen.token;
    return true;
}

static hx_status continue_document(hx_demo *demo, const hx_runtime *runtime, hx_demo_stage stage)
{
    hx_demo_result *result = &demo->results[stage];
    hx_request request = {.tenant = HX_DEFAULT_TENANT,
                          .namespace_name = runtime->space.name,
                          .prompt = demo->prompt,
                          .prompt_tokens = demo->prompt_tokens,
                          .max_tokens = HX_DEMO_TOKENS,
                          .on_token = keep_token,
                          .context = result};
    HX_TRY(hx_generate(runtime->scheduler, &request, &result->outcome));
    return hx_store_flush(runtime->store, hx_deadline_in_ms(TIMEOUT_MS));
}

static hx_status run_first_stages(hx_demo *demo, hx_runtime *runtime)
{
    HX_TRY(open_engine(demo, demo->results[HX_STAGE_COLD].layout, runtime));
    hx_log(HX_LOG_INFO, "1. cold: computing the KV of %zu tokens on %s", demo->prompt_tokens,
           hx_gpu_describe(runtime->gpu));
    HX_TRY(continue_document(demo, runtime, HX_STAGE_COLD));
    hx_log(HX_LOG_INFO, "2. the same prompt again");
    HX_TRY(continue_document(demo, runtime, HX_STAGE_DEVICE));
    hx_log(HX_LOG_INFO, "3. again, after evicting everything from device memory");
    hx_store_evict_all(runtime->store, HX_DEVICE);
    return continue_document(demo, runtime, HX_STAGE_DRAM);
}

typedef struct first_process_report {
    hx_error error;
    hx_demo_result results[HX_STAGE_DISK];
} first_process_report;

/* Reports, and then waits to be killed with its store still open. */
static void run_first_process(void *context, int output_fd)
{
    hx_demo *demo = context;
    hx_runtime runtime;
    first_process_report report = {0};
    hx_error_save(&report.error, run_first_stages(demo, &runtime));
    memcpy(report.results, demo->results, sizeof report.results);
    if (write(output_fd, &report, sizeof report) == sizeof report)
        for (;;)
            pause();
}

static hx_status run_and_crash(hx_demo *demo)
{
    hx_child process;
    first_process_report report;
    HX_TRY(hx_child_start(run_first_process, demo, &process));
    bool reported = fread(&report, sizeof report, 1, process.output) == 1;
    hx_child_end(&process, SIGKILL);
    if (!reported)
        return HX_FAIL(HX_IO, "the demo's first process ended early");
    HX_TRY(hx_error_restore(&report.error));
    memcpy(demo->results, report.results, sizeof report.results);
    hx_log(HX_LOG_INFO, "4. kill -9 %d; again, in a new process", (int)process.pid);
    return HX_OK;
}

static hx_status copy_context(hx_demo *demo, const hx_runtime *runtime)
{
    hx_chain *chain;
    hx_lease *lease = NULL;
    HX_TRY(hx_chain_create(runtime->store, HX_DEFAULT_TENANT, demo->space.name, demo->prompt, demo->prompt_tokens, NULL,
                           0, &chain));
    size_t blocks = 0, block_bytes = hx_spec_block_bytes(&demo->space.spec);
    int64_t deadline_ns = hx_deadline_in_ms(TIMEOUT_MS);
    hx_status status = hx_lease_start(chain, 0, hx_chain_blocks(chain), deadline_ns, &lease);
    if (status == HX_OK)
        status = hx_lease_wait(lease, deadline_ns, &blocks);
    demo->context_bytes = blocks * block_bytes;
    demo->context = malloc(demo->context_bytes + 1);
    for (size_t i = 0; demo->context && i < blocks; i++)
        hx_scatter_read(hx_lease_block(lease, i), demo->context + i * block_bytes);
    hx_lease_release(lease);
    hx_chain_free(chain);
    return demo->context ? status : HX_OUT_OF_MEMORY();
}

static hx_status run_after_restart(hx_demo *demo, hx_demo_stage stage)
{
    hx_runtime runtime;
    hx_status status = open_engine(demo, demo->results[stage].layout, &runtime);
    if (status == HX_OK)
        status = continue_document(demo, &runtime, stage);
    if (status == HX_OK && stage == HX_STAGE_DISK) {
        demo->space = runtime.space;
        demo->exact = hx_gpu_uses_host_memory(runtime.gpu);
        snprintf(demo->device, sizeof demo->device, "%s", hx_gpu_describe(runtime.gpu));
        status = copy_context(demo, &runtime);
    }
    hx_runtime_close(&runtime);
    return status;
}

static hx_status compare_bytes(void *user, uint64_t offset, const void *bytes, size_t size)
{
    const hx_demo *demo = user;
    return offset + size <= demo->context_bytes && !memcmp(demo->context + offset, bytes, size) ? HX_OK : HX_CORRUPT;
}

static hx_status fetch(hx_demo *demo, const char *address)
{
    hx_client *client;
    hx_client_match match = {.struct_size = sizeof match};
    hx_client_chain chain = {sizeof chain, demo->space.name, demo->prompt, .token_count = demo->prompt_tokens};
    hx_client_sink sink = {sizeof sink, compare_bytes, demo};
    hx_log(HX_LOG_INFO, "6. fetching the context over gRPC from helixkv serve on %s", address);
    HX_TRY(hx_client_connect(address, &(hx_client_options){sizeof(hx_client_options), .grpc_only = true}, &client));
    hx_status status = hx_client_lookup(client, &chain, &match); /* connects */
    int64_t start_ns = hx_now_ns();
    if (status == HX_OK)
        status = hx_client_get(client, &chain, &sink, &demo->fetched_tokens);
    demo->fetch_ms = hx_ms_since(start_ns);
    hx_client_close(client);
    if (status == HX_CORRUPT || (status == HX_OK && demo->fetched_tokens / demo->space.spec.block_tokens *
                                                            hx_spec_block_bytes(&demo->space.spec) !=
                                                        demo->context_bytes))
        return HX_FAIL(HX_CORRUPT, "the bytes fetched over gRPC are not those that the engine used");
    return status;
}

static hx_status serve_and_fetch(hx_demo *demo)
{
    hx_child server;
    hx_address_text address;
    HX_TRY(hx_child_serve((const char *[]){"--dram=0", "--data-dir", demo->data_dir.text, NULL}, &server, &address));
    hx_status status = fetch(demo, address.text);
    hx_child_end(&server, SIGTERM);
    return status;
}

hx_status hx_demo_run_stages(hx_demo *demo)
{
    for (hx_demo_stage stage = HX_STAGE_COLD; stage < HX_STAGES; stage++)
        demo->results[stage].layout = (hx_layout){stage == HX_STAGE_RELAID ? 2 : 1, 1};
    HX_TRY(run_and_crash(demo));
    HX_TRY(run_after_restart(demo, HX_STAGE_DISK));
    hx_log(HX_LOG_INFO, "5. again, with the KV sharded across two ranks");
    HX_TRY(run_after_restart(demo, HX_STAGE_RELAID));
    return serve_and_fetch(demo);
}
