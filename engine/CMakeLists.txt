pkg_check_modules(MODEL_FILE_LIBS REQUIRED IMPORTED_TARGET jansson oniguruma libutf8proc libcurl libcrypto)

add_library(hx_model_files STATIC
  buffer.c json.c
  checkpoint.c file_digest.c fingerprint.c registration.c weight_files.c weight_tensor.c
  config_experts.c config_rope.c config_section.c model_config.c
  hub.c hub_cache.c hub_client.c hub_settings.c
  added_tokens.c bpe.c pretokenizer.c tokenizer.c tokenizer_config.c tokenizer_encode.c unicode.c vocabulary.c
)
target_link_libraries(hx_model_files PUBLIC hx_base hx_kvstore PRIVATE PkgConfig::MODEL_FILE_LIBS)

add_library(hx_chat STATIC
  jinja/jinja.c jinja/run.c jinja/origins.c jinja/lexer.c jinja/parse_expression.c jinja/parse_statement.c
  jinja/evaluate.c jinja/execute.c jinja/value.c jinja/access.c jinja/operators.c jinja/print.c jinja/format.c
  jinja/builtin.c jinja/functions.c jinja/sequence_filters.c jinja/strings.c jinja/tests.c jinja/value_filters.c
  chat.c chat_calls.c chat_control_tokens.c chat_files.c chat_input.c
  reply.c reply_call.c reply_parts.c stop_strings.c
)
target_link_libraries(hx_chat PUBLIC hx_model_files PRIVATE PkgConfig::MODEL_FILE_LIBS m)

add_library(hx_engine STATIC
  share.c weight_loader.c weights.c weights_attention.c weights_ffn.c
  attend.c exchange.c feed_forward.c forward.c latent.c projection.c workspace.c
  layer_feed.c streamer.c
  eraser.c ferry.c follower.c joint.c portion.c relay.c
  admission.c batch.c generation.c generation_config.c job.c sampling.c scheduler.c
)
target_link_libraries(hx_engine PUBLIC hx_chat hx_model_files hx_kvstore)
