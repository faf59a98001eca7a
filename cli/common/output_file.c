#include "cli/common/output_file.h"

#include "base/error.h"
#include "base/timeline.h"

#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *_Atomic open_temporary;

static void clean_up_and_exit(int signal_number)
{
    const char *temporary = open_temporary;
    if (temporary)
        unlink(temporary);
    hx_timeline_finish(); /* NOLINT(bugprone-signal-handler): it only posts a semaphore and sleeps */
    signal(signal_number, SIG_DFL);
    raise(signal_number);
}

static void catch_unless_ignored(int signal_number)
{
    if (signal(signal_number, clean_up_and_exit) == SIG_IGN)
        signal(signal_number, SIG_IGN);
}

void hx_output_catch_signals(void)
{
    catch_unless_ignored(SIGINT);
    catch_unless_ignored(SIGTERM);
}

hx_status hx_output_file_open(const char *path, hx_output_file *file_out)
{
    *file_out = (hx_output_file){.name = path};
    struct stat existing;
    bool exists = stat(path, &existing) == 0;
    if (exists && !S_ISREG(existing.st_mode)) {
        file_out->stream = fopen(path, "we");
        return file_out->stream ? HX_OK : hx_file_fail("write", path);
    }
    /* A rename would replace a read-only file, or a link and not what it points to. */
    if (exists && (access(path, W_OK) != 0 || !realpath(path, file_out->target.text)))
        return hx_file_fail("write", path);
    if (!exists)
        HX_TRY(hx_path_format(&file_out->target, "%s", path));
    HX_TRY(hx_path_format(&file_out->temporary, "%s.%d.part", file_out->target.text, (int)getpid()));
    hx_output_catch_signals();
    file_out->stream = fopen(file_out->temporary.text, "wxe");
    if (!file_out->stream)
        return hx_file_fail("create", path);
    open_temporary = file_out->temporary.text;
    if (exists)
        fchmod(fileno(file_out->stream), existing.st_mode & 0777);
    return HX_OK;
}

hx_status hx_output_file_write(hx_output_file *file, const void *bytes, size_t size)
{
    return fwrite(bytes, 1, size, file->stream) == size ? HX_OK : hx_file_fail("write", file->name);
}

hx_status hx_output_file_close(hx_output_file *file, hx_status status)
{
    if (fclose(file->stream) != 0 && status == HX_OK)
        status = hx_file_fail("write", file->name);
    if (!*file->temporary.text)
        return status;
    if (status == HX_OK && rename(file->temporary.text, file->target.text) != 0)
        status = hx_file_fail("replace", file->name);
    if (status != HX_OK)
        unlink(file->temporary.text);
    open_temporary = NULL;
    return status;
}
