/* Who wrote each byte of a chat prompt, which decides the tokens that it may become. */
#ifndef HX_ENGINE_TEXT_TOKENIZER_ORIGIN_H
#define HX_ENGINE_TEXT_TOKENIZER_ORIGIN_H

/* The most trusted first. Arrays hold them as one uint8_t for each byte of a text. */
typedef enum hx_origin {
    HX_FROM_TEMPLATE,
    HX_FROM_ASSISTANT, /* the content or reasoning of an earlier reply */
    HX_FROM_CALLER
} hx_origin;

#endif
