#include "request.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "link.h"

#define FIRST_OPTIONS_SIZE (offsetof(agentcell_options, umask) + sizeof(unsigned))

enum { LARGEST_OPTIONS = 4096, DAEMONS_MARGIN = 1024 };

bool ac_read_options(agentcell_options *options, const agentcell_options *given, struct failure *failure)
{
    if (!given || given->size < FIRST_OPTIONS_SIZE || given->size > LARGEST_OPTIONS)
        return ac_fail(failure, "invalid_request", "Start from AGENTCELL_OPTIONS_INIT.", "the options have no size");
    for (size_t at = sizeof *options; at < given->size; at++)
        if (((const char *)given)[at])
            return ac_fail(failure, "unsupported", "Upgrade libagentcell.", "an option is newer than this library");
    memset(options, 0, sizeof *options);
    memcpy(options, given, given->size < sizeof *options ? given->size : sizeof *options);
    /* An image may name the command, and only a policy or an open cell can have one. */
    if (!(options->argv && options->argv[0]) && !options->policy && !options->cell)
        return ac_fail(failure, "invalid_request", "Name a program.", "`argv` is empty");
    if (options->cell && (options->policy || (options->secrets && *options->secrets)))
        return ac_fail(failure, "invalid_request", "Give them when you open the cell.",
                       "an open cell takes no policy and no secrets");
    return true;
}

static bool add_variables(struct text *line, const char *key, const char *const *list, struct failure *failure)
{
    if (!list || !*list)
        return true;
    ac_add(line, ",");
    ac_add_word(line, key);
    ac_add(line, ":{");
    for (; *list; list++) {
        size_t length = strcspn(*list, "=");
        if (!length || !ac_is_utf8(*list, length))
            return ac_fail(failure, "invalid_request", "Only a value may be any bytes.",
                           "a name in `%s` is empty or not UTF-8", key);
        const char *value = (*list)[length] ? *list + length + 1 : getenv(*list);
        if (!value)
            continue;
        ac_add_comma(line);
        ac_add_quoted(line, *list, length);
        ac_add(line, ":");
        ac_add_word(line, value);
    }
    ac_add(line, "}");
    return true;
}

bool ac_write_request(struct text *line, const agentcell_options *options, struct failure *failure)
{
    char number[64];
    ac_add(line, REQUEST("exec") "\"fds\":true,\"argv\":[");
    for (const char *const *word = options->argv; word && *word; word++) {
        ac_add_comma(line);
        ac_add_word(line, *word);
    }
    snprintf(number, sizeof number, "],\"umask\":%u", options->umask);
    ac_add(line, number);
    if (options->timeout_ms) {
        /* %f would follow the host's locale. */
        snprintf(number, sizeof number, ",\"timeout\":%" PRIu64 ".%03" PRIu64, options->timeout_ms / 1000,
                 options->timeout_ms % 1000);
        ac_add(line, number);
    }
    if (options->cwd) {
        ac_add(line, ",\"cwd\":");
        ac_add_word(line, options->cwd);
    }
    if (!add_variables(line, "env", options->env, failure) ||
        !add_variables(line, "secrets", options->secrets, failure))
        return false;
    if (options->policy) {
        ac_add(line, ",\"policy\":");
        if (!ac_add_policy(line, options->policy, failure))
            return false;
    }
    ac_add(line, "}}\n");
    if (line->failed)
        return ac_fail_memory(failure);
    return line->length <= MAX_LINE - DAEMONS_MARGIN ||
           ac_fail(failure, "invalid_request", "Pass the data as input, or in a file.",
                   "the request is larger than 8 MiB");
}
