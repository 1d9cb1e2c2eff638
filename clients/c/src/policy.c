#include <stdlib.h>
#include <string.h>

#include "policy_tables.h"
#include "request.h"

static bool has_any(struct json policy, const char *const *keys)
{
    while (*keys && !ac_json_member(policy, *keys).start)
        keys++;
    return *keys;
}

static void add_pairs(struct text *line, const char *const *names, bool only_absolute)
{
    for (; *names; names++) {
        const char *value = secure_getenv(*names);
        if (!value || !*value || (only_absolute && *value != '/') || !ac_is_utf8(value, strlen(value)))
            continue;
        ac_add_comma(line);
        ac_add(line, "[");
        ac_add_word(line, *names);
        ac_add(line, ",");
        ac_add_word(line, value);
        ac_add(line, "]");
    }
}

static void add_caller(struct text *line, struct json policy)
{
    bool toolchains = has_any(policy, keys_needing_env), network = has_any(policy, keys_needing_network);
    bool images = has_any(policy, keys_needing_images);
    if (!toolchains && !network && !images)
        return;
    ac_add(line, ",\"caller\":{");
    if (toolchains) {
        ac_add(line, "\"env\":[");
        add_pairs(line, caller_variables, false);
        ac_add(line, "]");
    }
    if (network) {
        ac_add_comma(line);
        ac_add(line, "\"network\":[");
        add_pairs(line, proxy_variables, false);
        add_pairs(line, trust_variables, true);
        ac_add(line, "]");
    }
    if (images) {
        ac_add_comma(line);
        ac_add(line, "\"images\":[");
        add_pairs(line, image_variables, false);
        add_pairs(line, image_path_variables, true);
        add_pairs(line, proxy_variables, false);
        add_pairs(line, trust_variables, true);
        ac_add(line, "]");
    }
    ac_add(line, "}");
}

bool ac_add_policy(struct text *line, const char *given, struct failure *failure)
{
    struct json policy = ac_json_parse(given, strlen(given));
    if (!ac_json_opens(policy, '{'))
        return ac_fail(failure, "invalid_policy", "Give one in UTF-8, such as {\"mem\": \"1G\"}.",
                       "the policy is not a JSON object");
    size_t open_length = policy.length - 1;
    while (strchr(" \t\r\n", policy.start[open_length - 1]))
        open_length--;
    /* In valid JSON a line break can only be white space. */
    for (size_t at = 0; at < open_length; at++)
        ac_add_bytes(line, strchr("\r\n", policy.start[at]) ? " " : policy.start + at, 1);
    const char *isolation = secure_getenv("AGENTCELL_ISOLATION");
    if (isolation && *isolation && !ac_json_member(policy, "isolation").start) {
        ac_add_comma(line);
        ac_add(line, "\"isolation\":");
        ac_add_word(line, isolation);
    }
    if (!ac_json_member(policy, "caller").start)
        add_caller(line, policy);
    ac_add(line, "}");
    return true;
}
