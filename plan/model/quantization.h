/* The formats in which a model was published, from its config and the files that quantisers leave beside it. Any
 * thread. */
#ifndef HX_PLAN_MODEL_QUANTIZATION_H
#define HX_PLAN_MODEL_QUANTIZATION_H

#include "plan/hardware/hardware.h"

typedef struct hx_quantization {
    hx_precision weights; /* BF16 stands for any unquantised format, and FP4 for any of 4 bits or fewer */
    bool quantized_kv;
} hx_quantization;

/* HX_UNSUPPORTED if the files name a method, but not in a way that tells its bits. */
hx_status hx_quantization_read(const char *config_path, hx_quantization *quantization_out);

#endif
