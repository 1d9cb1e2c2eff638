/* What Python has told the fast path. */
#include <stdbool.h>
#include <sys/stat.h>

#define EXPORT __attribute__((visibility("default")))

/* What may be done in an admitted folder. agentcelld/supervisor/paths/native.py has the same values. */
enum {
    FILES = 1,     /* anything to files and folders whose names are not watched */
    LINKS = 2,     /* making symbolic links too */
    UNGUARDED = 4, /* whatever the name */
    HIDING = 8,    /* but not to a file that has come since `hide` was searched for */
    ONLY_DATA = 16, /* and only under the names that are data at the top of a git folder */
    OBJECTS = 32,   /* the same holds in its folders whose names have two letters, where git keeps loose objects */
    BESIDE_A_GRANT = 64, /* but not by way of `..`, which may be meant for the host's folder */
};

EXPORT void paths_admit(const char *folder, int rights);
void reset_tables(void);
int rights_in(const char *folder);
bool is_watched(const char *name);
bool is_git_data(const char *name);

long describe(int folder, const char *name, struct statx *found);
/* Whether the host has made or changed it since `hide` was searched for. */
EXPORT bool paths_is_new(int folder, const char *name);
EXPORT void paths_note_own(int folder, const char *name);
EXPORT void paths_disown(int folder, const char *name);
