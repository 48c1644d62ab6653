#include "tests/fuzz/scratch.h"

#include "tests/fuzz/fuzz.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

static char directory[] = "/tmp/tpier-fuzz-XXXXXX"; /* short enough for a socket's address */

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static void remove_directory(void)
{
    nftw(directory, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

char *scratch_path(const char *name)
{
    static const char *made;
    char *path;

    if (!made) {
        made = mkdtemp(directory);
        assert(made);
        atexit(remove_directory);
    }

    const int length = asprintf(&path, "%s/%s", made, name);
    assert(length > 0);
    return path;
}
