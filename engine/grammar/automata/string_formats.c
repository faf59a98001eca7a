/* Each pattern takes the everyday forms of its format, and nothing that its RFC forbids. */
#include "engine/grammar/automata/regex.h"

#define DAY_OF_ANY_YEAR "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DATE "(" YEAR "-" DAY_OF_ANY_YEAR "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"

#define SOME(unit) "\\d{1,4}" unit
#define SECONDS SOME("S")
#define MINUTES SOME("M") "(" SECONDS ")?"
#define TIME_SPAN "T(" SOME("H") "(" MINUTES ")?|" MINUTES "|" SECONDS ")"
#define MONTHS SOME("M") "(" SOME("D") ")?"
#define DURATION "P((" SOME("Y") "(" MONTHS ")?|" MONTHS "|" SOME("D") ")(" TIME_SPAN ")?|" TIME_SPAN "|" SOME("W") ")"

#define BASE64 "[A-Za-z0-9+/]"
#define HEX "[0-9a-fA-F]"
#define UUID(version, variant) "^" HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}$"
#define RFC_UUID(version) UUID(version, "[89abAB]")

#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(more) GROUP "(:" GROUP "){" more "}"
#define SHORTENED(before, after) GROUPS(before) "::(" GROUPS("0," after) ")?"
#define IPV6_SHORT SHORTENED("0", "5") "|" SHORTENED("1", "4") "|" SHORTENED("2", "3")
#define IPV6_LONG SHORTENED("3", "2") "|" SHORTENED("4", "1") "|" SHORTENED("5", "0")
#define IPV6 "(" GROUPS("7") "|" GROUPS("6") "::|::(" GROUPS("0,6") ")?|" IPV6_SHORT "|" IPV6_LONG "|::ffff:" IPV4 ")"

#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
#define DOMAIN_LABEL "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
#define DOMAIN "(" DOMAIN_LABEL "\\.)*[a-zA-Z][a-zA-Z0-9]*(-[a-zA-Z0-9]+)*"
#define MAILBOX_WORD "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
#define EMAIL MAILBOX_WORD "(\\." MAILBOX_WORD ")*@(" DOMAIN_LABEL "\\.)+[a-zA-Z]{2,63}"

#define URI_CHARACTER(more) "([a-zA-Z0-9._~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define PORT "(:([1-5]?\\d{1,4}|6[0-4]\\d{3}|65[0-4]\\d\\d|655[0-2]\\d|6553[0-5]))?"
#define AUTHORITY "//(" URI_CHARACTER(":") "+@)?(" DOMAIN "|" IPV4 ")" PORT
#define PATH "(/" URI_CHARACTER(":@/") "*)?"
#define URI_END "(\\?" URI_CHARACTER(":@/?") "*)?(#" URI_CHARACTER(":@/?") "*)?"
#define URI "[a-z][a-z0-9+.-]*:(" AUTHORITY PATH "|(/|///)?" URI_CHARACTER(":@") "+" PATH ")" URI_END

static const hx_string_format formats[] = {
    {"date", "^" DATE "$", 0},
    {"time", "^" TIME "$", 0},
    {"date-time", "^" DATE "T" TIME "$", 0},
    {"duration", "^" DURATION "$", 0},
    {"uuid", UUID(HEX, HEX), 0},
    {"uuid1", RFC_UUID("1"), 0},
    {"uuid3", RFC_UUID("3"), 0},
    {"uuid4", RFC_UUID("4"), 0},
    {"uuid5", RFC_UUID("5"), 0},
    {"uuid7", RFC_UUID("7"), 0},
    {"ipv4", "^" IPV4 "$", 0},
    {"ipv6", "^" IPV6 "$", 0},
    {"ipvanyaddress", "^(" IPV4 "|" IPV6 ")$", 0},
    {"hostname", "^(" LABEL "\\.)*[a-zA-Z]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?$", 253},
    {"email", "^" EMAIL "$", 0},
    {"uri", "^" URI "$", 0},
    {"base64", "^(" BASE64 "{4})*(" BASE64 "{2}==|" BASE64 "{3}=)?$", 0},
    {"binary", NULL, 0},
    {"password", NULL, 0},
    {"path", NULL, 0},
    {"file-path", NULL, 0},
    {"directory-path", NULL, 0},
};

const hx_string_format *hx_string_format_find(hx_text name)
{
    for (size_t i = 0; i < HX_COUNT(formats); i++)
        if (hx_text_is(name, formats[i].name))
            return &formats[i];
    return NULL;
}
