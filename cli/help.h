/* The text of --help, on standard output. Main thread only. */
#ifndef HX_CLI_HELP_H
#define HX_CLI_HELP_H

#include "cli/common/command.h"

/* Lists the commands whose names start with `prefix`. `commands` ends with NULL. */
void hx_help_list(const hx_command *const *commands, const char *prefix);
void hx_help_command(const hx_command *command);

#endif
