# What bench/store.py runs beside the helixkv command.
add_executable(bare_grpc bare_grpc.c)
target_link_libraries(bare_grpc PRIVATE hx_base hx_grpc_core)

add_executable(drives_probe drives_probe.c)
target_link_libraries(drives_probe PRIVATE hx_kvstore hx_tiers_simulated)

add_executable(store_probe store_probe.c)
target_link_libraries(store_probe PRIVATE hx_kvstore)

# Run by hand; docs/reference/performance.md has the commands.
add_executable(waiting_probe waiting_probe.c)
target_link_libraries(waiting_probe PRIVATE hx_client hx_server hx_tiers_simulated)

add_executable(embedded_probe embedded_probe.c)
target_link_libraries(embedded_probe PRIVATE hx_client_shared hx_base)

add_executable(dram_probe dram_probe.c)
target_link_libraries(dram_probe PRIVATE hx_kvstore)

add_executable(eviction_probe eviction_probe.c)
target_link_libraries(eviction_probe PRIVATE hx_kvstore)

add_executable(index_probe index_probe.c)
target_link_libraries(index_probe PRIVATE hx_kvstore hx_tiers_simulated)

# What bench/pool.py runs.
add_executable(pool_probe pool_probe.c ../cli/bench/pattern.c)
target_link_libraries(pool_probe PRIVATE hx_client)

add_executable(delay_switch delay_switch.c)
target_link_libraries(delay_switch PRIVATE hx_base)

# What bench/object_tier.py runs.
add_executable(codec_probe codec_probe.c)
target_link_libraries(codec_probe PRIVATE hx_tiers_codec)

# What bench/engine.py runs.
add_executable(hop_b_probe hop_b_probe.c)
target_link_libraries(hop_b_probe PRIVATE hx_engine_exec hx_engine_model hx_gpu)

add_executable(limits_probe limits_probe.c)
target_link_libraries(limits_probe PRIVATE hx_gpu)
target_compile_options(limits_probe PRIVATE -O2 -ffp-contract=fast)
if(NOT CMAKE_CROSSCOMPILING)
  target_compile_options(limits_probe PRIVATE -march=native)
endif()

add_executable(perplexity perplexity.c)
target_link_libraries(perplexity PRIVATE hx_engine_exec hx_engine_hub hx_engine_model hx_engine_text_tokenizer hx_gpu)

# What bench/fit_kernels.py runs.
add_executable(kernel_probe kernel_probe.c)
target_link_libraries(kernel_probe PRIVATE hx_plan_cost)

# Run by hand; docs/reference/performance.md has the commands.
add_executable(sampling_probe sampling_probe.c)
target_link_libraries(sampling_probe PRIVATE hx_engine_sample hx_gpu)

add_executable(mask_probe mask_probe.c)
target_link_libraries(mask_probe PRIVATE hx_engine_grammar)

add_executable(step_probe step_probe.c)
target_link_libraries(step_probe PRIVATE hx_engine_sched hx_engine_model)
target_compile_options(step_probe PRIVATE -Wno-unused-parameter) # its device does nothing

# What bench/gpu_loads.py preloads.
if(TARGET hx_cuda_headers)
  add_library(no_copies MODULE no_copies.c)
  target_link_libraries(no_copies PRIVATE hx_cuda_headers)
  set_target_properties(no_copies PROPERTIES C_VISIBILITY_PRESET default)
endif()
