/* Moves public structs, which begin with their size, between this library and a program that was compiled against an
 * older or newer header. Any thread. */
#ifndef HX_CLIENT_SIZED_STRUCT_H
#define HX_CLIENT_SIZED_STRUCT_H

#include "helixkv/status.h"

#include <stddef.h>

/* Fields that the caller's struct lacks become zero. One that is set, and that ours lacks, is HX_UNSUPPORTED. */
hx_status hx_sized_struct_read(const void *theirs, void *ours_out, size_t our_size);
/* Call before the work, so that a result is never lost to a missing size. */
hx_status hx_sized_struct_check(const void *theirs);
/* Keeps the caller's size, and zeroes the fields that ours lacks. */
void hx_sized_struct_write(const void *ours, size_t our_size, void *theirs_out);

#endif
