#include "client/sized_struct.h"

#include "base/arith.h"
#include "base/error.h"

#include <string.h>

/* Far more than any struct will reach; a larger size was never set. */
enum { MAX_STRUCT_BYTES = 4096 };

static size_t size_of(const void *theirs)
{
    return *(const size_t *)theirs;
}

hx_status hx_sized_struct_check(const void *theirs)
{
    if (!theirs || size_of(theirs) <= sizeof(size_t) || size_of(theirs) > MAX_STRUCT_BYTES)
        return HX_FAIL(HX_INVALID, "a struct is NULL or lacks its size; set struct_size to sizeof the struct");
    return HX_OK;
}

hx_status hx_sized_struct_read(const void *theirs, void *ours_out, size_t our_size)
{
    HX_TRY(hx_sized_struct_check(theirs));
    for (size_t i = our_size; i < size_of(theirs); i++)
        if (((const char *)theirs)[i])
            return HX_FAIL(HX_UNSUPPORTED, "a struct sets a field that libhelixkv " HX_VERSION " lacks; upgrade it");
    memset(ours_out, 0, our_size);
    memcpy(ours_out, theirs, HX_MIN(size_of(theirs), our_size));
    return HX_OK;
}

void hx_sized_struct_write(const void *ours, size_t our_size, void *theirs_out)
{
    size_t their_size = size_of(theirs_out);
    memset(theirs_out, 0, their_size);
    memcpy(theirs_out, ours, HX_MIN(their_size, our_size));
    *(size_t *)theirs_out = their_size;
}
