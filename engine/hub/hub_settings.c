#include "engine/hub/hub_settings.h"

#include "base/arith.h"
#include "base/error.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { ANSWER_TIMEOUT_SECONDS = 10, STALL_TIMEOUT_SECONDS = 30, MAX_TIMEOUT_SECONDS = 3600 };

/* An empty variable counts as unset. */
static const char *variable(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

/* Containers and service files pass a leading ~ on unexpanded. */
static hx_status expand_home(const char *path, hx_path *path_out)
{
    bool at_home = !strncmp(path, "~/", 2);
    return hx_path_format(path_out, "%s%s", at_home ? variable("HOME", "~") : "", path + at_home);
}

/* `override` if there is one, or else `name` in Hugging Face's home. */
static hx_status locate(const char *override, const char *name, hx_path *path_out)
{
    if (override)
        return expand_home(override, path_out);
    const char *chosen = variable("HF_HOME", NULL);
    hx_path home;
    HX_TRY(chosen ? expand_home(chosen, &home) : hx_path_in_cache("huggingface", &home));
    return hx_path_format(path_out, "%s/%s", home.text, name);
}

static hx_status keep_token(const char *text, const char *source, hx_hub_settings *settings)
{
    static const char spaces[] = " \t\r\n";
    text += strspn(text, spaces);
    size_t length = 0;
    while (isgraph((unsigned char)text[length]))
        length++;
    if (text[length + strspn(text + length, spaces)] || length >= sizeof settings->token)
        return HX_FAIL(HX_INVALID, "%s does not hold a Hugging Face token; give the token alone", source);
    memcpy(settings->token, text, length);
    return HX_OK;
}

static hx_status read_token(hx_hub_settings *settings)
{
    const char *given = variable("HF_TOKEN", NULL);
    if (given)
        return keep_token(given, "HF_TOKEN", settings);
    hx_path path;
    char *text = NULL;
    size_t size = 0;
    if (locate(variable("HF_TOKEN_PATH", NULL), "token", &path) != HX_OK ||
        hx_file_read(path.text, sizeof settings->token, &text, &size) != HX_OK)
        return HX_OK; /* most models need none */
    hx_status status = keep_token(text, path.text, settings);
    free(text);
    return status;
}

static hx_status read_endpoint(hx_path *endpoint_out)
{
    const char *url = variable("HF_ENDPOINT", "https://huggingface.co");
    if (strncmp(url, "https://", strlen("https://")) != 0 && strncmp(url, "http://", strlen("http://")) != 0)
        return HX_FAIL(HX_INVALID, "HF_ENDPOINT must start with https:// or http://");
    size_t length = strlen(url);
    while (url[length - 1] == '/')
        length--;
    return hx_path_format(endpoint_out, "%.*s", (int)length, url);
}

static bool is_on(const char *value)
{
    return !strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") || !strcasecmp(value, "on");
}

static int64_t timeout_ms(const char *name, double default_seconds)
{
    double seconds = strtod(variable(name, "0"), NULL);
    return (int64_t)(1000 * (seconds >= 0.001 ? HX_MIN(seconds, MAX_TIMEOUT_SECONDS) : default_seconds));
}

hx_status hx_hub_settings_read(hx_hub_settings *settings_out)
{
    hx_hub_settings settings = {.offline = is_on(variable("HF_HUB_OFFLINE", variable("TRANSFORMERS_OFFLINE", "0"))),
                                .ca_file = variable("SSL_CERT_FILE", variable("CURL_CA_BUNDLE", NULL)),
                                .ca_folder = variable("SSL_CERT_DIR", NULL),
                                .answer_timeout_ms = timeout_ms("HF_HUB_ETAG_TIMEOUT", ANSWER_TIMEOUT_SECONDS),
                                .stall_timeout_ms = timeout_ms("HF_HUB_DOWNLOAD_TIMEOUT", STALL_TIMEOUT_SECONDS)};
    HX_TRY(locate(variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", NULL)), "hub", &settings.cache));
    HX_TRY(read_endpoint(&settings.endpoint));
    HX_TRY(read_token(&settings));
    *settings_out = settings;
    return HX_OK;
}
