/* What the stand-in's files share. One recursive lock guards all of it. */
#ifndef HX_TESTS_CUDA_EMULATOR_H
#define HX_TESTS_CUDA_EMULATOR_H

#include "base/list.h"
#include "tests/cuda/runtime/counts.h"
#include "tests/cuda/runtime/emulated.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

enum { MAX_GPUS = 16, MAX_LANES = 64 };

typedef enum injection {
    FAIL_CALL,
    FAULT_WORK,
    HANG_WORK,
    ABSENT_RANK,
    BROKEN_LINK,
    BLOCKED_GROUP,
    INJECTIONS
} injection;

/* What the ranks of a communicator share. */
typedef struct clique {
    bool aborted, broken;
    bool has_reduced;
    unsigned linked[MAX_GPUS];            /* a bit for each rank that one has sent to */
    int founder;                          /* the process that made its id */
    unsigned here;                        /* a bit for each rank in this process */
    unsigned carried[MAX_GPUS][MAX_GPUS]; /* messages so far, from one rank to another, of which one is elsewhere */
} clique;

/* A kernel, a copy or an exchange. Each queue and graph that holds it counts as a holder. */
typedef struct task {
    void (*run)(void *);
    void *argument;
    void (*release)(void *);
    unsigned holders;
    bool uses_copy_engine; /* so it reaches every device's memory */
    clique *clique;        /* exchanges only, as is the rest */
    unsigned ranks;        /* a bit for each that must arrive */
    bool (*hear)(void *);  /* posts to other processes once, and says whether all theirs has come */
    pthread_t launched_by;
    int launched_rank;
} task;

typedef struct queue queue;
typedef struct capture capture;

/* The first `count` steps of a queue. */
typedef struct mark {
    queue *queue;
    size_t count;
} mark;

typedef struct step {
    task *task; /* NULL to wait for `awaited` */
    int rank;
    mark awaited;
    bool stuck;
} step;

/* Never freed, since marks outlive streams. */
struct queue {
    hx_link link;
    int device;
    capture *capture; /* if set, the steps are a graph's pattern and never run */
    bool advancing;
    size_t dropped, done, count, capacity; /* steps[0] is step number `dropped` */
    step *steps;
};

struct CUstream_st {
    queue *queue; /* `live`, or a pattern while it is captured */
    queue *live;
    int priority;
};

/* device.c */
extern _Thread_local int current_device;
extern cudaError_t device_faults[MAX_GPUS];
int lock_emulator(void);
void unlock_emulator(const int *held);
_Noreturn void misuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *zeroed(size_t bytes);
int gpu_count(void);
/* A number from the environment. */
int setting(const char *name, int otherwise);
/* Counts one more chance for an injection, and says whether it is the chosen one. */
bool strikes(injection kind);
/* Also leaves a failure for cudaGetLastError. */
cudaError_t reply(cudaError_t error);
cudaError_t admit_call(void);
bool device_reaches(int device, int owner);
unsigned bus_of(int device);
void skip_time(void);
void keep_real_time(void);

#define LOCKED() const int held __attribute__((cleanup(unlock_emulator), unused)) = lock_emulator()
#define RUNTIME_CALL()                                                                                                 \
    LOCKED();                                                                                                          \
    cudaError_t refusal = admit_call();                                                                                \
    if (refusal != cudaSuccess)                                                                                        \
    return refusal

/* shortage.c. Counts one more allocation, and says whether it finds no memory. */
bool runs_out(void);

#define ALLOCATING_CALL()                                                                                              \
    RUNTIME_CALL();                                                                                                    \
    if (runs_out())                                                                                                    \
    return reply(cudaErrorMemoryAllocation)

/* queue.c */
task *task_create(void (*run)(void *), void *argument, void (*release)(void *));
void task_drop(task *work);
queue *queue_create(int device);
mark queue_end(queue *of);
void queue_push(queue *onto, step next);
/* Runs what the mark needs and nothing else. False if that is stuck. */
bool reach(mark goal);
/* For calls that block: `caller` would never return if the work is stuck. */
void reach_or_die(mark goal, const char *caller);
void finish_device(int device, const char *caller);

/* post.c */
void post_send(clique *among, int from, int to, const float *floats, size_t count);
bool post_has_come(const clique *among, int from, int to);
void post_receive(clique *among, int from, int to, float *floats, size_t count);

/* memory.c */
enum { NO_DEVICE = -1, EVERY_DEVICE = -2 };

typedef struct region {
    hx_link link;
    char *start, *mapping; /* no mapping if the memory is the caller's */
    size_t bytes, mapped_bytes;
    int device; /* NO_DEVICE for pinned memory */
    bool exposed, exported;
    unsigned imports;          /* if it is another process's */
    cudaIpcMemHandle_t handle; /* if it is that, or exported */
} region;

extern hx_link regions;
size_t page_bytes(void);
region *region_at(const void *address);
region *add_region(region added);
void remove_region(region *gone);
/* Makes the memory that a device reaches accessible, and no other. */
void expose_memory(int device);
void check_device_range(int device, const void *start, size_t bytes);

/* stream.c */
/* Takes over the caller's hold on the task. */
void stream_push(cudaStream_t stream, task *work, int rank);

/* graph.c */
/* Applies the rules for a wait where the stream or the mark is being captured. */
void capture_wait(cudaStream_t stream, mark awaited);
/* After an error in the stream: its capture, if it has one, can only be ended. */
void invalidate_capture(cudaStream_t stream);
/* For the calls that a capture forbids unless its mode is relaxed. */
void check_safe_to_call(const char *caller);

#endif
