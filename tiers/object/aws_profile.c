#include "tiers/object/aws_profile.h"

#include "base/arith.h"
#include "base/buffer.h"
#include "base/file.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum { MAX_FILE_BYTES = 4 << 20, NAME_BYTES = 256 };

struct hx_aws_profile {
    hx_buffer pairs; /* each key and value with its NUL; the last of a key counts */
    bool exists;
};

const char *hx_aws_variable(const char *name)
{
    const char *value = name ? getenv(name) : NULL;
    return value && *value ? value : NULL;
}

const char *hx_aws_setting(const hx_aws_profile *profile, const char *variable, const char *key)
{
    const char *found = hx_aws_variable(variable), *pairs = profile->pairs.bytes;
    if (found || !key)
        return found;
    for (size_t at = 0; at < profile->pairs.size;) {
        const char *name = pairs + at, *value = name + strlen(name) + 1;
        found = !strcasecmp(name, key) ? value : found;
        at += strlen(name) + strlen(value) + 2;
    }
    return found;
}

static char *trim(char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    for (char *end = text + strlen(text); end > text && isspace((unsigned char)end[-1]);)
        *--end = '\0';
    return text;
}

/* Whether the text in a section's brackets is `kind`, then spaces and `name`. Only the default needs no kind. */
static bool is_section(const char *title, const char *kind, const char *name)
{
    size_t length = strlen(kind);
    if (!strcmp(title, name))
        return !length || !strcmp(name, "default");
    return length && !strncmp(title, kind, length) && isspace((unsigned char)title[length]) &&
           !strcmp(title + length + strspn(title + length, " \t"), name);
}

static hx_status add_section(hx_aws_profile *profile, char *text, const char *kind, const char *name)
{
    const char *prefix = !strcmp(kind, "services") ? "services." : "", *parent = NULL;
    size_t parent_indent = 0;
    bool is_wanted = false;
    for (char *raw; (raw = strsep(&text, "\n"));) {
        size_t indent = strspn(raw, " \t");
        char *line = trim(raw), *value = strchr(line, '='), key[NAME_BYTES];
        if (*line == '[') {
            line[strcspn(line, "]")] = '\0';
            is_wanted = is_section(trim(line + 1), kind, name);
            profile->exists = profile->exists || is_wanted;
            parent = NULL;
        } else if (is_wanted && value && *line != '#' && *line != ';') {
            *value = '\0';
            value = trim(value + 1);
            parent = indent > parent_indent ? parent : NULL;
            snprintf(key, sizeof key, "%s%s%s%s", prefix, parent ? parent : "", parent ? "." : "", trim(line));
            if (*value) {
                HX_TRY(hx_buffer_append(&profile->pairs, key, strlen(key) + 1));
                HX_TRY(hx_buffer_append(&profile->pairs, value, strlen(value) + 1));
            } else if (!parent) {
                parent = line;
                parent_indent = indent;
            }
        }
    }
    return HX_OK;
}

static hx_status add_file(hx_aws_profile *profile, const char *variable, const char *file, const char *kind,
                          const char *name)
{
    const char *given = hx_aws_variable(variable), *home = hx_aws_variable("HOME");
    hx_path path;
    if (!given && !home)
        return HX_OK;
    if (given && home && !strncmp(given, "~/", 2))
        HX_TRY(hx_path_format(&path, "%s%s", home, given + 1));
    else
        HX_TRY(given ? hx_path_format(&path, "%s", given) : hx_path_format(&path, "%s/.aws/%s", home, file));
    char *text;
    size_t size;
    hx_status status = hx_file_read(path.text, MAX_FILE_BYTES, &text, &size);
    if (status != HX_OK) /* a service may be kept out of its home */
        return status == HX_NOT_FOUND || !given ? HX_OK : HX_FAIL(HX_INVALID, "%s: %s", variable, hx_last_error());
    status = add_section(profile, text, kind, name);
    free(text);
    return status;
}

static hx_status load(hx_aws_profile *profile)
{
    const char *given = hx_aws_variable("AWS_PROFILE"), *name = given ? given : "default";
    HX_TRY(add_file(profile, "AWS_CONFIG_FILE", "config", "profile", name));
    HX_TRY(add_file(profile, "AWS_SHARED_CREDENTIALS_FILE", "credentials", "", name));
    if (given && !profile->exists)
        return HX_FAIL(HX_INVALID, "AWS_PROFILE is '%s', which is in neither AWS's config nor its credentials file",
                       given);
    const char *services = hx_aws_setting(profile, NULL, "services");
    char section[NAME_BYTES];
    snprintf(section, sizeof section, "%s", services ? services : "");
    return services ? add_file(profile, "AWS_CONFIG_FILE", "config", "services", section) : HX_OK;
}

hx_status hx_aws_profile_load(hx_aws_profile **profile_out)
{
    hx_aws_profile *profile = calloc(1, sizeof *profile);
    hx_status status = profile ? load(profile) : HX_OUT_OF_MEMORY();
    if (status == HX_OK)
        *profile_out = profile;
    else
        hx_aws_profile_free(profile);
    return status;
}

void hx_aws_profile_free(hx_aws_profile *profile)
{
    if (profile)
        free(profile->pairs.bytes);
    free(profile);
}

const char *hx_aws_endpoint(const hx_aws_profile *profile, const char *service_variable, const char *service_key)
{
    char variable[NAME_BYTES], key[NAME_BYTES];
    snprintf(variable, sizeof variable, "AWS_ENDPOINT_URL_%s", service_variable);
    snprintf(key, sizeof key, "services.%s.endpoint_url", service_key);
    const char *found = hx_aws_variable(variable);
    found = found ? found : hx_aws_setting(profile, "AWS_ENDPOINT_URL", key);
    return found ? found : hx_aws_setting(profile, NULL, "endpoint_url");
}

const char *hx_aws_region(const hx_aws_profile *profile)
{
    const char *region = hx_aws_variable("AWS_REGION");
    region = region ? region : hx_aws_setting(profile, "AWS_DEFAULT_REGION", "region");
    return region ? region : "us-east-1";
}

const char *hx_aws_domain(const char *region)
{
    return !strncmp(region, "cn-", 3) ? "amazonaws.com.cn" : "amazonaws.com";
}
