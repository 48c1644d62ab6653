#include "tests/support/runner.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    SECONDS_PER_TEST = 600
}; /* only ends hangs: no test measures time */

void require_slow(void)
{
    if (!getenv("TPIER_TEST_SLOW"))
        skip_test("slow; run ./dev test --slow");
}

static struct built_file {
    struct built_file *next;
    char path[2 * PATH_MAX];
} * built_files; /* keeps them reachable, for the leak checker */

const char *find_built(const char *name)
{
    struct built_file *file = malloc(sizeof *file);
    char directory[PATH_MAX];

    if (!file || !realpath("/proc/self/exe", directory))
        ck_abort_msg("cannot find this program: %s", strerror(errno));
    file->next = built_files;
    built_files = file;

    for (char *slash; (slash = strrchr(directory, '/'));) {
        *slash = '\0';
        snprintf(file->path, sizeof file->path, "%s/%s", directory, name);
        if (access(file->path, F_OK) == 0)
            return file->path;
    }
    ck_abort_msg("%s has not been built", name);
}

bool on_real_gpu(void)
{
    return getenv("TPIER_TEST_GPU") != NULL;
}

/* TPIER_TEST_SHARD=I/N runs every Nth test, from the Ith. Each counts itself in shared memory. */
static struct {
    unsigned long index;
    unsigned long count;
    unsigned long *started;
} shard;

static void skip_unless_in_shard(void)
{
    if ((*shard.started)++ % shard.count != shard.index)
        skip_test("another shard's");
}

static bool use_shard(TCase *tests, const char *text)
{
    char *end;

    shard.index = strtoul(text, &end, 10);
    shard.count = *end == '/' ? strtoul(end + 1, &end, 10) : 0;
    shard.started = mmap(NULL, sizeof *shard.started, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    tcase_add_checked_fixture(tests, skip_unless_in_shard, NULL);
    return !*end && shard.index < shard.count && shard.started != MAP_FAILED;
}

/* check keeps no test names in its results, but its own TAP log has them. Skips need rewriting. */
static int report(FILE *log)
{
    char line[4096];
    int failures = 0;

    while (fgets(line, sizeof line, log)) {
        bool failed = strncmp(line, "not ok", strlen("not ok")) == 0;
        char *skip = failed ? strstr(line, ": " SKIP_PREFIX) : NULL;

        if (skip)
            printf("%.*s # SKIP %s", (int)(skip - line - strlen("not ")), line + strlen("not "),
                   skip + strlen(": " SKIP_PREFIX));
        else
            fputs(line, stdout);
        failures += failed && !skip;
    }
    return failures;
}

int main(void)
{
    Suite *suite = suite_create(program_invocation_short_name);
    TCase *tests = tcase_create(program_invocation_short_name);
    FILE *log = tmpfile();
    const char *shard_text = getenv("TPIER_TEST_SHARD");
    char log_path[32];

    if (shard_text && !use_shard(tests, shard_text)) {
        fputs("TPIER_TEST_SHARD must be like 0/4, or 3/4\n", stderr);
        return EXIT_FAILURE;
    }
    if (!log) {
        perror("tmpfile");
        return EXIT_FAILURE;
    }
    snprintf(log_path, sizeof log_path, "/proc/self/fd/%d", fileno(log));

    tcase_set_timeout(tests, SECONDS_PER_TEST);
    add_tests(tests);
    suite_add_tcase(suite, tests);

    SRunner *runner = srunner_create(suite);
    srunner_set_tap(runner, log_path);
    srunner_run_all(runner, CK_SILENT);
    srunner_free(runner);

    int failures = report(log);
    fclose(log);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
