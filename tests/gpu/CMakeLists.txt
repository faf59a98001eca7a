# Needs no library but the project's own, so that it also builds for another CPU or on a bare GPU machine.
add_executable(conformance conformance.c expert_cases.c kernel_cases.c product_cases.c rig.c sampling_cases.c
                           stream_cases.c)
target_link_libraries(conformance PRIVATE hx_gpu)
target_compile_options(conformance PRIVATE -Wno-missing-field-initializers) # shapes leave out what a kernel ignores
add_test(NAME gpu_conformance_cpu COMMAND conformance cpu)
set_tests_properties(gpu_conformance_cpu PROPERTIES SKIP_RETURN_CODE 77)

add_executable(attention_check attention_batch.c attention_check.c rig.c)
target_link_libraries(attention_check PRIVATE hx_gpu)
target_compile_options(attention_check PRIVATE -Wno-missing-field-initializers)
add_test(NAME gpu_attention_cpu COMMAND attention_check cpu)
