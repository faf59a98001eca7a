#include "tiers/object/aws_credentials.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/text/json.h"
#include "tiers/object/aws_profile.h"
#include "tiers/object/xml.h"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

enum { STALL_MS = 10000, INSTANCE_STALL_MS = 1000, MAX_TOKEN_BYTES = 16384, URL_BYTES = 2048 };

typedef struct credential_search {
    hx_http_client *http;
    const hx_aws_profile *profile;
    hx_aws_credentials *found;
    char *token;           /* read from a file */
    hx_buffer form;        /* that is sent to STS */
    hx_http_answer answer; /* the latest */
} credential_search;

/* They go into headers, so a line's end must not. */
static bool copy_text(char *to, size_t capacity, const char *text)
{
    return (size_t)snprintf(to, capacity, "%s", text ? text : "") < capacity && !strpbrk(to, "\r\n");
}

static hx_status take(hx_aws_credentials *found, const char *source, const char *key_id, const char *secret,
                      const char *session_token, const char *expiration)
{
    struct tm expires = {0};
    if (!key_id || !secret || !*key_id || !*secret)
        return HX_FAIL(HX_DENIED, "%s must give both an access key's id and its secret", source);
    if (!copy_text(found->key_id, sizeof found->key_id, key_id) ||
        !copy_text(found->secret, sizeof found->secret, secret) ||
        !copy_text(found->session_token, sizeof found->session_token, session_token) ||
        (expiration && !strptime(expiration, "%Y-%m-%dT%H:%M:%S", &expires)))
        return HX_FAIL(HX_DENIED, "the AWS credentials from %s are malformed", source);
    found->expires_unix_ms = expiration ? (int64_t)timegm(&expires) * 1000 : 0;
    return HX_OK;
}

static hx_status ask(credential_search *search, const char *source, const hx_http_query *query)
{
    free(search->answer.body.bytes);
    search->answer = (hx_http_answer){0};
    hx_status status = hx_http_client_send(search->http, query, &search->answer);
    if (status != HX_OK)
        return HX_FAIL(status == HX_DENIED ? status : HX_UNAVAILABLE, "cannot get credentials from %s: %s", source,
                       hx_last_error());
    long code = search->answer.code;
    if (code == 200)
        return HX_OK;
    char message[256];
    hx_xml_find(&search->answer.body, "Message", message, sizeof message);
    return HX_FAIL(code >= 500 || code == 429 ? HX_UNAVAILABLE : HX_DENIED, "%s refused credentials with HTTP %ld%s%s",
                   source, code, *message ? ": " : "", message);
}

static hx_status take_json(credential_search *search, const char *source)
{
    json_t *object = json_loadb(search->answer.body.bytes, search->answer.body.size, 0, NULL);
    hx_status status = take(search->found, source, hx_json_text(object, "AccessKeyId", NULL),
                            hx_json_text(object, "SecretAccessKey", NULL), hx_json_text(object, "Token", NULL),
                            hx_json_text(object, "Expiration", NULL));
    json_decref(object);
    return status;
}

static hx_status read_token(credential_search *search, const char *path)
{
    size_t size;
    if (hx_file_read(path, MAX_TOKEN_BYTES, &search->token, &size) != HX_OK)
        return HX_FAIL(HX_DENIED, "no AWS credentials: %s", hx_last_error());
    search->token[strcspn(search->token, "\r\n")] = '\0';
    return HX_OK;
}

static hx_status from_web_identity(credential_search *search, const char *token_path)
{
    const char *role = hx_aws_setting(search->profile, "AWS_ROLE_ARN", "role_arn");
    const char *session = hx_aws_setting(search->profile, "AWS_ROLE_SESSION_NAME", "role_session_name");
    const char *endpoint = hx_aws_endpoint(search->profile, "STS", "sts"), *region = hx_aws_region(search->profile);
    if (!role)
        return HX_FAIL(HX_INVALID, "a web identity needs a role; set AWS_ROLE_ARN");
    HX_TRY(read_token(search, token_path));
    HX_TRY(hx_url_append(&search->form, "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn=", role));
    HX_TRY(hx_url_append(&search->form, "&RoleSessionName=", session ? session : "helixkv"));
    HX_TRY(hx_url_append(&search->form, "&WebIdentityToken=", search->token));
    char url[URL_BYTES], expiration[64];
    snprintf(url, sizeof url, "https://sts.%s.%s/", region, hx_aws_domain(region));
    HX_TRY(ask(search, "STS",
               &(hx_http_query){"POST", endpoint ? endpoint : url, .body = search->form.bytes,
                                .body_bytes = search->form.size, .stall_ms = STALL_MS}));
    hx_aws_credentials given;
    const hx_buffer *body = &search->answer.body;
    hx_xml_find(body, "AccessKeyId", given.key_id, sizeof given.key_id);
    hx_xml_find(body, "SecretAccessKey", given.secret, sizeof given.secret);
    hx_xml_find(body, "SessionToken", given.session_token, sizeof given.session_token);
    hx_xml_find(body, "Expiration", expiration, sizeof expiration);
    return take(search->found, "STS", given.key_id, given.secret, given.session_token, expiration);
}

/* As in AWS's own tools, plain HTTP may go only to this host, or to the agents of ECS and EKS. */
static bool is_safe_for_token(const char *url)
{
    static const char *const hosts[] = {"localhost", "[::1]", "169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"};
    CURLU *parsed = curl_url();
    char *host = NULL;
    bool safe = !strncasecmp(url, "https://", strlen("https://"));
    if (parsed && !curl_url_set(parsed, CURLUPART_URL, url, 0) && !curl_url_get(parsed, CURLUPART_HOST, &host, 0)) {
        uint8_t address[4];
        safe = safe || (inet_pton(AF_INET, host, address) == 1 && address[0] == 127);
        for (size_t i = 0; i < HX_COUNT(hosts); i++)
            safe = safe || !strcmp(host, hosts[i]);
    }
    curl_free(host);
    curl_url_cleanup(parsed);
    return safe;
}

static hx_status from_container(credential_search *search, const char *relative, const char *full)
{
    static const char SOURCE[] = "the container's endpoint";
    char url[URL_BYTES], header[MAX_TOKEN_BYTES + 32];
    snprintf(url, sizeof url, "%s%s", relative ? "http://169.254.170.2" : "", relative ? relative : full);
    if (!is_safe_for_token(url))
        return HX_FAIL(HX_INVALID, "AWS_CONTAINER_CREDENTIALS_FULL_URI must be https://, or on this host");
    const char *path = hx_aws_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
    if (path)
        HX_TRY(read_token(search, path));
    const char *token = path ? search->token : hx_aws_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN");
    snprintf(header, sizeof header, "Authorization: %.*s", token ? (int)strcspn(token, "\r\n") : 0, token ? token : "");
    HX_TRY(ask(search, SOURCE,
               &(hx_http_query){"GET", url, {token ? header : NULL}, .skips_proxy = true, .stall_ms = STALL_MS}));
    return take_json(search, SOURCE);
}

/* Version 2 of the service, which wants a token first. */
static hx_status from_instance(credential_search *search)
{
    static const char SOURCE[] = "the instance's metadata service";
    const char *endpoint =
        hx_aws_setting(search->profile, "AWS_EC2_METADATA_SERVICE_ENDPOINT", "ec2_metadata_service_endpoint");
    endpoint = endpoint ? endpoint : "http://169.254.169.254";
    int length = (int)strlen(endpoint) - (endpoint[strlen(endpoint) - 1] == '/');
    char url[URL_BYTES], header[1024] = "X-aws-ec2-metadata-token-ttl-seconds: 300";
    hx_http_query query = {"PUT", url, {header}, .body = "", .skips_proxy = true, .stall_ms = INSTANCE_STALL_MS};
    snprintf(url, sizeof url, "%.*s/latest/api/token", length, endpoint);
    HX_TRY(ask(search, SOURCE, &query));
    const char *text = search->answer.body.bytes;
    snprintf(header, sizeof header, "X-aws-ec2-metadata-token: %.*s", (int)strcspn(text, "\r\n"), text);
    query.method = "GET";
    query.body = NULL;
    snprintf(url, sizeof url, "%.*s/latest/meta-data/iam/security-credentials/", length, endpoint);
    HX_TRY(ask(search, SOURCE, &query));
    text = search->answer.body.bytes;
    snprintf(url + strlen(url), sizeof url - strlen(url), "%.*s", (int)strcspn(text, "\r\n"), text);
    HX_TRY(ask(search, SOURCE, &query));
    return take_json(search, SOURCE);
}

/* Going on to the next source would act as somebody whom the operator did not choose. */
static hx_status refuse_other_sources(const hx_aws_profile *profile)
{
    static const char *const keys[] = {"source_profile", "credential_source", "credential_process", "sso_session",
                                       "sso_start_url"};
    for (size_t i = 0; i < HX_COUNT(keys); i++)
        if (hx_aws_setting(profile, NULL, keys[i]))
            return HX_FAIL(HX_INVALID,
                           "the AWS profile has %s, which helixkv does not support; give it keys or a web identity",
                           keys[i]);
    return HX_OK;
}

static hx_status search_sources(credential_search *search)
{
    const hx_aws_profile *profile = search->profile;
    const char *key_id = hx_aws_variable("AWS_ACCESS_KEY_ID");
    if (key_id)
        return take(search->found, "the environment", key_id, hx_aws_variable("AWS_SECRET_ACCESS_KEY"),
                    hx_aws_variable("AWS_SESSION_TOKEN"), NULL);
    const char *token_path = hx_aws_setting(profile, "AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file");
    if (token_path)
        return from_web_identity(search, token_path);
    HX_TRY(refuse_other_sources(profile));
    if ((key_id = hx_aws_setting(profile, NULL, "aws_access_key_id")))
        return take(search->found, "the AWS profile", key_id, hx_aws_setting(profile, NULL, "aws_secret_access_key"),
                    hx_aws_setting(profile, NULL, "aws_session_token"), NULL);
    const char *relative = hx_aws_variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    const char *full = hx_aws_variable("AWS_CONTAINER_CREDENTIALS_FULL_URI");
    if (relative || full)
        return from_container(search, relative, full);
    const char *disabled = hx_aws_variable("AWS_EC2_METADATA_DISABLED");
    bool asks = !disabled || strcasecmp(disabled, "true") != 0;
    if (asks && from_instance(search) == HX_OK)
        return HX_OK;
    return HX_FAIL(HX_DENIED,
                   "found no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE%s%s",
                   asks ? "; " : "", asks ? hx_last_error() : "");
}

hx_status hx_aws_credentials_find(hx_http_client *http, hx_aws_credentials *credentials_out)
{
    hx_aws_profile *profile;
    HX_TRY(hx_aws_profile_load(&profile));
    hx_aws_credentials found;
    credential_search search = {http, profile, &found, .token = NULL};
    hx_status status = search_sources(&search);
    if (status == HX_OK)
        *credentials_out = found;
    free(search.answer.body.bytes);
    free(search.form.bytes);
    free(search.token);
    hx_aws_profile_free(profile);
    return status;
}
