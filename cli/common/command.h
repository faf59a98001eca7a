/* A subcommand of helixkv. Each is defined in its own file and listed in main.c, which parses its options, prints its
 * help and turns its failure into one line and an exit status. Main thread only. */
#ifndef HX_CLI_COMMON_COMMAND_H
#define HX_CLI_COMMON_COMMAND_H

#include "base/options/options.h"

#define HX_OPTION_LIST(...) ((const hx_option[]){__VA_ARGS__, HX_OPT_NONE})

typedef struct hx_command {
    const char *name;          /* one word, or two as in "namespace create" */
    const char *operand;       /* the placeholder of its one argument, or NULL if it takes none */
    const char *summary;       /* one line */
    const char *details;       /* lines for the end of its help; may be NULL */
    const char *example;       /* what follows "helixkv " */
    const hx_option *options;  /* all that it takes, HX_COMMON_OPTIONS included */
    const hx_option *required; /* may be NULL */
    /* May be NULL. Its failure is bad usage, status 2. */
    hx_status (*check)(const hx_options *options);
    /* Its failure is status 1. It prints with stdio; main.c notices a write that failed. */
    hx_status (*run)(const hx_options *options);
} hx_command;

#endif
