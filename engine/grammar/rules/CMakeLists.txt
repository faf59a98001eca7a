hx_part(USES engine/grammar/automata engine/text/tokenizer)
