/* The helixkv command: finds the subcommand, parses its options, and turns its result into an exit status. */
#include "base/error.h"
#include "base/log.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/output_file.h"
#include "cli/help.h"
#include "rpc/transport/transport.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_OK, EXIT_FAILED, EXIT_BAD_USAGE };

extern const hx_command hx_demo_command;
extern const hx_command hx_serve_command;
extern const hx_command hx_generate_command;
extern const hx_command hx_tokenize_command;
extern const hx_command hx_namespace_create_command;
extern const hx_command hx_namespace_list_command;
extern const hx_command hx_namespace_show_command;
extern const hx_command hx_namespace_delete_command;
extern const hx_command hx_put_command;
extern const hx_command hx_get_command;
extern const hx_command hx_lookup_command;
extern const hx_command hx_prefetch_command;
extern const hx_command hx_delete_command;
extern const hx_command hx_context_create_command;
extern const hx_command hx_context_list_command;
extern const hx_command hx_context_show_command;
extern const hx_command hx_context_update_command;
extern const hx_command hx_context_delete_command;
extern const hx_command hx_context_export_command;
extern const hx_command hx_context_import_command;
extern const hx_command hx_stats_command;
extern const hx_command hx_cluster_status_command;
extern const hx_command hx_cluster_drain_command;
extern const hx_command hx_cluster_retire_command;
extern const hx_command hx_check_command;
extern const hx_command hx_drive_drop_command;
extern const hx_command hx_bench_store_command;
extern const hx_command hx_replay_command;
extern const hx_command hx_plan_capacity_command;
extern const hx_command hx_plan_helix_command;
extern const hx_command hx_plan_validate_command;
extern const hx_command hx_topology_command;

/* In the order of --help. */
static const hx_command *const commands[] = {
    &hx_demo_command,
    &hx_serve_command,
    &hx_generate_command,
    &hx_tokenize_command,
    &hx_namespace_create_command,
    &hx_namespace_list_command,
    &hx_namespace_show_command,
    &hx_namespace_delete_command,
    &hx_put_command,
    &hx_get_command,
    &hx_lookup_command,
    &hx_prefetch_command,
    &hx_delete_command,
    &hx_context_create_command,
    &hx_context_list_command,
    &hx_context_show_command,
    &hx_context_update_command,
    &hx_context_delete_command,
    &hx_context_export_command,
    &hx_context_import_command,
    &hx_stats_command,
    &hx_cluster_status_command,
    &hx_cluster_drain_command,
    &hx_cluster_retire_command,
    &hx_check_command,
    &hx_drive_drop_command,
    &hx_bench_store_command,
    &hx_replay_command,
    &hx_plan_capacity_command,
    &hx_plan_helix_command,
    &hx_plan_validate_command,
    &hx_topology_command,
    NULL,
};

static int finish(hx_status status)
{
    if (status == HX_OK && hx_output_flush() == HX_OK)
        return EXIT_OK;
    hx_log(HX_LOG_ERROR, "%s", hx_last_error());
    return EXIT_FAILED;
}

static int bad_usage(const char *command_name)
{
    hx_log(HX_LOG_ERROR, "%s (see helixkv %s%s--help)", hx_last_error(), command_name, *command_name ? " " : "");
    return EXIT_BAD_USAGE;
}

static hx_status check_usage(const hx_command *command, const hx_options *options)
{
    if (options->operand && !command->operand)
        return HX_FAIL(HX_INVALID, "unexpected argument '%s'", options->operand);
    if (!options->operand && command->operand)
        return HX_FAIL(HX_INVALID, "%s needs its %s argument", command->name, command->operand);
    for (const hx_option *option = command->required; option && *option != HX_OPT_NONE; option++) {
        const hx_option_spec *spec = &hx_option_table[*option];
        if (!hx_option_given(options, *option))
            return HX_FAIL(HX_INVALID, "%s needs --%s %s", command->name, spec->name, spec->placeholder);
    }
    return command->check ? command->check(options) : HX_OK;
}

static int run_command(const hx_command *command, char *const *arguments, size_t count)
{
    hx_options options;
    if (hx_options_parse(command->options, arguments, count, &options) != HX_OK)
        return bad_usage(command->name);
    int exit_status;
    if (options.help) {
        hx_help_command(command);
        exit_status = finish(HX_OK);
    } else if (check_usage(command, &options) != HX_OK) {
        exit_status = bad_usage(command->name);
    } else {
        hx_log_set_level((hx_log_level)hx_option_number(&options, HX_OPT_LOG_LEVEL));
        if (hx_option_given(&options, HX_OPT_TRACE)) /* a timeline must be finished to be read */
            hx_output_catch_signals();
        exit_status = finish(command->run(&options));
    }
    hx_options_free(&options);
    return exit_status;
}

/* What follows the first word of `name` ("" or the second word), or NULL if `word` is not that word. */
static const char *after_word(const char *name, const char *word)
{
    size_t length = strcspn(name, " ");
    return strlen(word) == length && !strncmp(name, word, length) ? name + length + (name[length] == ' ') : NULL;
}

static bool asks_for_help(const char *argument)
{
    return !strcmp(argument, "--help") || !strcmp(argument, "-h") || !strcmp(argument, "help");
}

static int dispatch(char *const *arguments, size_t count)
{
    const char *first = arguments[0], *second = count > 1 ? arguments[1] : "";
    bool is_group = false;
    for (const hx_command *const *command = commands; *command; command++) {
        const char *rest = after_word((*command)->name, first);
        size_t words = rest && *rest ? 2 : 1;
        if (rest && (!*rest || !strcmp(rest, second)))
            return run_command(*command, arguments + words, count - words);
        is_group |= rest != NULL;
    }
    if (asks_for_help(is_group ? second : first)) {
        hx_help_list(commands, is_group ? first : "");
        return finish(HX_OK);
    }
    const char *word = is_group ? second : first;
    if (!*word || *word == '-')
        hx_error_set("name a command after '%s', before any options", is_group ? first : "helixkv");
    else
        hx_error_set("unknown command '%s%s%s'", is_group ? first : "", is_group ? " " : "", word);
    return bad_usage(is_group ? first : "");
}

/* Were standard output closed, the next file opened would take its number and receive what is printed. */
static void occupy_closed_streams(void)
{
    int fd;
    do
        fd = open("/dev/null", O_RDONLY);
    while (fd >= 0 && fd <= STDERR_FILENO);
    if (fd >= 0)
        close(fd);
}

int main(int argc, char **argv)
{
    occupy_closed_streams();
    hx_transport_silence();
    /* A closed pipe and a file-size limit then fail a write, which is reported. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (argc < 2) {
        hx_error_set("name a command");
        return bad_usage("");
    }
    if (!strcmp(argv[1], "--version")) {
        puts("helixkv " HX_VERSION);
        return finish(HX_OK);
    }
    return dispatch(argv + 1, (size_t)argc - 1);
}
