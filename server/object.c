#include "server/object.h"

#include "base/file.h"

#include <unistd.h>

enum { COMPRESSION_ZSTD, COMPRESSION_NONE };

hx_status hx_object_options_check(const hx_options *options)
{
    bool has_url = hx_option_given(options, HX_OPT_OBJECT_URL);
    if (has_url && !hx_option_given(options, HX_OPT_OBJECT_BUDGET))
        return HX_FAIL(HX_INVALID, "a bucket has no size of its own; add --object-budget, such as 1TiB");
    if (!has_url &&
        (hx_option_given(options, HX_OPT_OBJECT_BUDGET) || hx_option_given(options, HX_OPT_OBJECT_TIMEOUT) ||
         hx_option_given(options, HX_OPT_OBJECT_COMPRESSION)))
        return HX_FAIL(HX_INVALID,
                       "--object-budget, --object-timeout and --object-compression are for a bucket; add --object-url");
    return HX_OK;
}

hx_object_options hx_object_options_from(const hx_options *options)
{
    return (hx_object_options){.url = hx_option_text(options, HX_OPT_OBJECT_URL),
                               .bytes = hx_option_number(options, HX_OPT_OBJECT_BUDGET),
                               .timeout_ms = (int64_t)hx_option_number(options, HX_OPT_OBJECT_TIMEOUT) * 1000,
                               .compresses = hx_option_number(options, HX_OPT_OBJECT_COMPRESSION) == COMPRESSION_ZSTD,
                               .is_in_pool = hx_option_given(options, HX_OPT_ETCD)};
}

hx_status hx_object_check_not_left_out(const hx_store_options *store)
{
    hx_path path;
    for (size_t i = 0; !store->object.url && i < HX_MAX_DRIVES && store->data_dirs[i]; i++)
        if (hx_path_format(&path, "%s/bucket", store->data_dirs[i]) == HX_OK && !access(path.text, F_OK))
            return HX_FAIL(HX_INVALID,
                           "this store has used a bucket, which would keep what is deleted without it; add "
                           "--object-url, or remove %s to leave the bucket for good",
                           path.text);
    return HX_OK;
}
