/* Moves rows for another engine. gpu/device/rows.h has the contracts. */
#ifndef HX_GPU_CUDA_ROWS_H
#define HX_GPU_CUDA_ROWS_H

#include "gpu/device/rows.h"

extern const hx_row_backend hx_cuda_rows;

#endif
