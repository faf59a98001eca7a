/* Two processes share KV tensors by CUDA IPC, as an engine and the server do. The status is 77 if there is no GPU. */
#include "base/arith.h"
#include "base/error.h"
#include "gpu/gpu.h"
#include "gpu/ipc/imported.h"

#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LAYERS = 3, PAGES = 160, BLOCKS = 150, TOKENS = 16, HEADS = 2, PLANES = 2, RUN_BYTES = 32, SKIPPED = 77 };
/* Each half holds more runs than a batch, and ends within one. */
enum { STAGING_BYTES = 2 * 270001, CHUNK_BYTES = 100003 };

/* Its size is a multiple of the driver's largest page, so that the next byte is certainly outside. */
typedef union engine_memory {
    struct {
        char other_tensor[512];
        uint8_t kv[LAYERS][PAGES][TOKENS][HEADS][PLANES][RUN_BYTES];
    };
    uint8_t bytes[2 << 20];
} engine_memory;

static engine_memory before, after;
static union {
    uint8_t runs[BLOCKS][LAYERS][HEADS][PLANES][TOKENS][RUN_BYTES];
    uint8_t bytes[BLOCKS * LAYERS * HEADS * PLANES * TOKENS * RUN_BYTES];
} blocks;

#define REQUIRE(condition) require(condition, #condition)

static void require(bool holds, const char *what)
{
    if (!holds) {
        printf("FAILED %s: %s\n", what, hx_last_error());
        exit(1);
    }
}

static size_t page_of(size_t block)
{
    return (block * 7 + 3) % PAGES;
}

/* The blocks are what the pages hold at first, and the pages end up with those bytes inverted. */
static void make_contents(void)
{
    for (size_t i = 0; i < sizeof before; i++)
        before.bytes[i] = (uint8_t)hx_mix(i);
    after = before;
    for (size_t row = 0; row < (size_t)BLOCKS * LAYERS; row++) {
        for (size_t run = 0; run < (size_t)HEADS * PLANES * TOKENS; run++) {
            size_t block = row / LAYERS, layer = row % LAYERS;
            size_t head = run / TOKENS / PLANES, plane = run / TOKENS % PLANES, token = run % TOKENS;
            uint8_t *bytes = after.kv[layer][page_of(block)][token][head][plane];
            memcpy(blocks.runs[block][layer][head][plane][token], bytes, RUN_BYTES);
            for (size_t i = 0; i < RUN_BYTES; i++)
                bytes[i] ^= 0xff;
        }
    }
}

static void copy_now(void *to, const void *from, cudaStream_t stream)
{
    REQUIRE(cudaMemcpyAsync(to, from, sizeof before, cudaMemcpyDefault, stream) == cudaSuccess);
    REQUIRE(cudaStreamSynchronize(stream) == cudaSuccess);
}

static int run_engine(int server)
{
    int ordinal;
    void *device, *pinned;
    cudaStream_t stream;
    cudaIpcMemHandle_t handle;
    if (read(server, &ordinal, sizeof ordinal) != sizeof ordinal)
        return 0;
    REQUIRE(cudaSetDevice(ordinal) == cudaSuccess);
    REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
    REQUIRE(cudaMalloc(&device, sizeof before) == cudaSuccess);
    REQUIRE(cudaHostAlloc(&pinned, sizeof before, cudaHostAllocDefault) == cudaSuccess);
    copy_now(device, memcpy(pinned, &before, sizeof before), stream);
    REQUIRE(cudaIpcGetMemHandle(&handle, device) == cudaSuccess);
    REQUIRE(write(server, &handle, sizeof handle) == sizeof handle);
    if (read(server, &ordinal, 1) != 1)
        return 0;
    copy_now(pinned, device, stream);
    REQUIRE(memcmp(pinned, after.bytes, sizeof after) == 0);
    return 0;
}

static void read_and_invert(hx_imported *imported)
{
    uint64_t offsets[BLOCKS];
    for (size_t block = 0; block < BLOCKS; block++)
        offsets[block] = page_of(block) * sizeof before.kv[0][0];
    REQUIRE(hx_imported_begin(imported, offsets, BLOCKS) == HX_OK);
    for (size_t done = 0, size; done < sizeof blocks; done += size) {
        const void *bytes;
        size = CHUNK_BYTES;
        REQUIRE(hx_imported_read(imported, &size, &bytes) == HX_OK);
        REQUIRE(memcmp(bytes, blocks.bytes + done, size) == 0);
    }
    REQUIRE(hx_imported_flush(imported) == HX_OK);
    for (size_t i = 0; i < sizeof blocks; i++)
        blocks.bytes[i] ^= 0xff;
    REQUIRE(hx_imported_begin(imported, offsets, BLOCKS) == HX_OK);
    for (size_t end = sizeof blocks, size; end; end -= size) {
        size = HX_MIN(end, CHUNK_BYTES);
        REQUIRE(hx_imported_write(imported, end - size, blocks.bytes + end - size, size) == HX_OK);
    }
    REQUIRE(hx_imported_flush(imported) == HX_OK);
}

static void run_server(int engine, const hx_card *card)
{
    hx_ipc_handle handle;
    REQUIRE(write(engine, &card->ordinal, sizeof card->ordinal) == sizeof card->ordinal);
    REQUIRE(read(engine, &handle, sizeof handle) == sizeof handle);
    hx_exported_tensor tensors[LAYERS];
    for (size_t layer = 0; layer < LAYERS; layer++)
        tensors[layer] = (hx_exported_tensor){handle, sizeof before.other_tensor + layer * sizeof *before.kv};
    hx_row_shape shape = {.axes = {{HEADS, sizeof ****before.kv}, {PLANES, RUN_BYTES}, {TOKENS, sizeof ***before.kv}},
                          .axis_count = 3,
                          .run_bytes = RUN_BYTES,
                          .tensor_bytes = sizeof *before.kv};
    hx_imported_options options = {card->pci_bus_id, tensors, LAYERS, shape, STAGING_BYTES};
    hx_imported *imported, *refused;
    REQUIRE(hx_imported_open(&options, &imported) == HX_OK);
    /* The driver must know the allocation's size, and closing these imports must leave the others. */
    tensors[LAYERS - 1].offset = sizeof before - shape.tensor_bytes + 1;
    REQUIRE(hx_imported_open(&options, &refused) == HX_INVALID && strstr(hx_last_error(), "outside its allocation"));
    read_and_invert(imported);
    REQUIRE(write(engine, "", 1) == 1);
    int status;
    REQUIRE(wait(&status) > 0 && status == 0);
    hx_imported_close(imported);
}

int main(void)
{
    int ends[2];
    make_contents();
    REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    pid_t engine = fork(); /* before CUDA starts, which does not survive one */
    REQUIRE(engine >= 0);
    close(ends[engine ? 1 : 0]);
    if (!engine)
        return run_engine(ends[1]);
    hx_gpu_survey survey;
    if (hx_gpu_find("cuda", &survey) != HX_OK) {
        printf("no GPU: %s\n", hx_last_error());
        return SKIPPED;
    }
    run_server(ends[0], &survey.cards[survey.card_count - 1]);
    puts("CUDA IPC: another process's tensors were read and written");
    return 0;
}
