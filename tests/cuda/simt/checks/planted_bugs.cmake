# Bugs in attention, each of which a case of attention_check must catch. They share one copy of the module, in which
# HX_PLANTED_BUG picks one, since attention takes long to compile.
set(planted_root ${CMAKE_CURRENT_BINARY_DIR}/planted)
set(planted_units attention.cu attention_decode.cu attention_prefill.cu)
set(planted_files ${planted_units} attention_pieces.h attention_plan.h prefill_products.h prefill_tiles.h warp_attention.h)
foreach(file ${planted_files})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_dir}/${file})
  file(READ ${kernel_dir}/${file} text_of_${file})
endforeach()
set(bug 0)
set(planted_cases)

# Puts `wrong` in place of the first `right` in `file` that has no bug yet.
function(hx_plant name case file right wrong)
  set(text "${text_of_${file}}")
  string(FIND "${text}" "${right}" at)
  if(at LESS 0)
    message(FATAL_ERROR "${file} no longer holds ${right}; update the planted bug ${name}")
  endif()
  math(EXPR bug "${bug} + 1")
  string(LENGTH "${right}" length)
  math(EXPR end "${at} + ${length}")
  string(SUBSTRING "${text}" 0 ${at} before)
  string(SUBSTRING "${text}" ${end} -1 after)
  string(REPLACE "(" " (" spaced "${right}")
  set(text_of_${file} "${before}(planted(${bug}) ? ${wrong} : ${spaced})${after}" PARENT_SCOPE)
  set(bug ${bug} PARENT_SCOPE)
  set(planted_cases ${planted_cases} "${case}" PARENT_SCOPE)
  # The emulator itself stops some. Once grep has ended, the next report ends the program.
  hx_simt_test(NAME cuda_planted_${name} MODULE_DIR ${planted_root} EXPECT "FAILED attention|simt: "
               COMMAND sh -c "HX_PLANTED_BUG=${bug} \"$0\" cuda '${case}' 2>&1 | grep -m 1 -e FAILED -e 'simt: '"
                       $<TARGET_FILE:attention_check>)
endfunction()

# Decode's main loop, and the joining of its warps.
hx_plant(decode_barrier decode attention_decode.cu "__syncthreads()" "void()")
hx_plant(decode_reuse_barrier decode attention_decode.cu "__syncthreads()" "void()")
hx_plant(decode_join_barrier decode attention_decode.cu "__syncthreads()" "void()")
hx_plant(decode_copy_wait decode attention_decode.cu "await_copies<AHEAD - 1>()" "await_copies<AHEAD>()")
hx_plant(decode_stage decode attention_decode.cu "(step - AHEAD) % STAGES" "HX_MIN(step - AHEAD, AHEAD)")
hx_plant(decode_rescale decode warp_attention.h "exp2f(largest[set] - peak)" "1.0F")
hx_plant(latent_score_barrier latent warp_attention.h "__syncthreads()" "void()")

# The cutting of a batch into pieces.
hx_plant(share_end decode attention_pieces.h "HX_MIN(end - own, tiles)" "HX_MIN(end - own + 1, tiles)")
hx_plant(last_share decode attention_pieces.h "last_share - first_share" "HX_MIN(last_share - first_share, 9U)")
hx_plant(slots_shared mixed attention_pieces.h "plan.first_slot + place.slots_before" "plan.first_slot")
hx_plant(slots_of_decodes mixed attention.cu "decode_parts - 1" "0")

# Prefill's pipeline.
hx_plant(prefill_barrier prefill attention_prefill.cu "meet_from_anywhere<PREFILL_THREADS>()" "void()")
hx_plant(prefill_first_barrier prefill attention_prefill.cu "__syncthreads()" "void()")
hx_plant(prefill_copy_wait prefill prefill_tiles.h "await_copies<0>()" "await_copies<1>()")
hx_plant(prefill_fp8_wait "fp8 prefill" prefill_tiles.h "await_copies<0>()" "void()")
hx_plant(prefill_fp8_scales "fp8 prefill" attention_prefill.cu "state.apply_scales(tiles, step, 1)"
         "state.apply_scales(tiles, step, 0)")
hx_plant(prefill_mask prefill attention_prefill.cu "first_token + TOKENS > seen_by_all" "first_token > seen_by_all")
hx_plant(prefill_rescale prefill attention_prefill.cu "shrink[0] != 1 || shrink[1] != 1" "shrink[0] != 1")
hx_plant(prefill_resume windows attention_prefill.cu "plan.args.resumes && piece.part == 0" "false")
hx_plant(wgmma_proxy_fence prefill prefill_products.h "publish_shared()" "void()")
hx_plant(wgmma_fence prefill prefill_products.h "begin_products()" "void()")
hx_plant(wgmma_wait prefill prefill_products.h "await_products<NEWEST>()" "await_products<NEWEST + 1>()")
hx_plant(wgmma_descriptor prefill prefill_products.h "leading_bytes / 16 << 16" "leading_bytes / 32 << 16")
hx_plant(ldmatrix_rows prefill prefill_products.h "16 * step + lane % 16" "16 * step + (lane + 8) % 16")

foreach(file ${planted_files})
  if(text_of_${file} MATCHES "__syncthreads\\(")
    message(FATAL_ERROR "${file} has a barrier that no planted bug leaves out")
  endif()
  # Only the kernels that those cases need are compiled.
  string(REGEX REPLACE "entry_for<HX_FP16, 64>\\(\\),[^}]*WIDEST>\\(\\)}"
         "entry_for<HX_FP16, 128>(), entry_for<HX_BF16, 128>(), entry_for<HX_BF16, WIDEST>(), entry_for<HX_FP8, 128>()}"
         text "${text_of_${file}}")
  string(REGEX REPLACE "entry_for<HX_[A-Z0-9]+, 64>\\(\\)," "" text "${text}")
  file(CONFIGURE OUTPUT ${planted_root}/gpu/cuda/kernels/${file} CONTENT "@text@" @ONLY)
endforeach()

list(TRANSFORM planted_units PREPEND ${planted_root}/gpu/cuda/kernels/)
hx_emulated_kernels(planted_objects ${planted_units})
target_include_directories(planted_objects BEFORE PRIVATE ${planted_root})
target_compile_options(planted_objects PRIVATE -O1 -g0 --include=${CMAKE_CURRENT_SOURCE_DIR}/planted.h)
set_target_properties(planted_objects PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
hx_cuda_module(cuda_planted ${planted_root} $<TARGET_OBJECTS:hx_cuda_runtime> $<TARGET_OBJECTS:planted_objects>)
target_link_libraries(cuda_planted PRIVATE hx_cuda_kernels_emulated)

# With no bug picked, the copy passes.
list(REMOVE_DUPLICATES planted_cases)
hx_simt_test(NAME cuda_planted_none MODULE_DIR ${planted_root}
             COMMAND sh -ec "for case do \"$0\" cuda \"$case\"\ndone" $<TARGET_FILE:attention_check> ${planted_cases})
