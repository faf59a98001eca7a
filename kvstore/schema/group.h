/* Layer groups: the layers of a model that share a kind of cache and a geometry. docs/reference/groups.md explains
 * them. Pure functions; any thread. */
#ifndef HX_KVSTORE_SCHEMA_GROUP_H
#define HX_KVSTORE_SCHEMA_GROUP_H

#include "base/arith.h"
#include "base/dtype.h"

#include <stdbool.h>

enum { HX_MAX_GROUPS = 32, HX_MAX_STEP_TOKENS = 65536, HX_MAX_LAYERS = 1024, HX_MAX_KV_HEADS = 1024 };
#define HX_MAX_BLOCK_BYTES (64 * HX_MIB)

/* By what it takes to resume at a position. These numbers are stored on disk and hashed into keys. */
typedef enum hx_group_kind {
    HX_GROUP_FULL = 1,   /* every block before it */
    HX_GROUP_WINDOW = 2, /* the blocks that cover the window before it */
    HX_GROUP_STATE = 3   /* the one block that ends there, which is a snapshot */
} hx_group_kind;

/* No field has a default here. Its bytes are stored and hashed as they are. */
typedef struct hx_group {
    hx_group_kind kind;
    uint32_t layers;
    uint32_t kv_heads;
    uint32_t head_dim; /* values in a key, or in a head's whole state */
    uint32_t block_tokens;
    hx_dtype dtype;
    uint32_t value_dim;      /* 0 for a group with one plane: keys alone, a latent or a state */
    uint32_t latent_dim;     /* as in hx_namespace_spec */
    uint32_t compress_ratio; /* tokens to an entry; 1 unless the KV is compressed */
    uint32_t window_tokens;  /* 0 unless it is a window */
    uint32_t chunked;        /* 1 if the window starts at the last multiple of its size, and does not slide */
} hx_group;

typedef struct hx_group_list {
    uint32_t count;
    hx_group items[HX_MAX_GROUPS];
} hx_group_list;

/* "full", "window" or "state"; NULL for any other number. */
const char *hx_group_kind_name(hx_group_kind kind);
/* As hx_dtype_name, and "bytes". */
const char *hx_group_dtype_name(hx_dtype dtype);
/* Their inverses, for groups[`number`], which the error names. NULL is refused. */
hx_status hx_group_kind_parse(const char *name, uint32_t number, hx_group_kind *kind_out);
hx_status hx_group_dtype_parse(const char *name, uint32_t number, hx_dtype *dtype_out);

/* The error names the group and the field. The functions below need checked groups. */
hx_status hx_groups_check(const hx_group_list *groups);
/* A namespace resumes only at multiples of this *step*, which is the least that is whole blocks in every group. */
uint32_t hx_groups_step_tokens(const hx_group_list *groups);

/* One head in one layer of one block: its planes, and in fp8 then their scales. */
uint64_t hx_group_head_bytes(const hx_group *group);
uint64_t hx_group_block_bytes(const hx_group *group);
/* The blocks that it needs to resume after `tokens`, which is a multiple of its block. */
hx_range hx_group_needs(const hx_group *group, size_t tokens);

/* What the full groups take for each token. */
double hx_groups_token_bytes(const hx_group_list *groups);
/* The most that the other groups take at one resume point. */
uint64_t hx_groups_resume_bytes(const hx_group_list *groups);

#endif
