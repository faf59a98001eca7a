#include "tiers/common/tier.h"

const char *hx_tier_name(hx_tier tier)
{
    static const char *const names[] = {"device", "dram", "disk", "object"};
    return names[tier];
}

const char *hx_tier_flag(hx_tier tier)
{
    static const char *const flags[] = {"--device-mem", "--dram", "--disk", "--object-budget"};
    return flags[tier];
}
