#include "daemon/machine.h"
#include "tests/support/runner.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static void write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");

    ck_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static uint64_t limit_for(const char *membership)
{
    write_file("membership", membership);
    return cgroup_memory_limit("membership", ".");
}

START_TEST(the_tightest_cgroup_counts)
{
    static const char *const made[] = {
        "membership", "a/b/memory.max", "a/memory.max", "memory/memory.limit_in_bytes", "a/b",
        "a",          "memory",
    };
    char root[] = "/tmp/tpier-test-XXXXXX";

    ck_assert(mkdtemp(root) && !chdir(root));
    ck_assert(!mkdir("a", 0700) && !mkdir("a/b", 0700) && !mkdir("memory", 0700));
    write_file("a/b/memory.max", "max\n");
    write_file("a/memory.max", "5000\n");
    write_file("memory/memory.limit_in_bytes", "3000\n");

    ck_assert_uint_eq(limit_for("0::/a/b\n"), 5000);
    ck_assert_uint_eq(limit_for("4:memory:/not/mounted/here\n0::/a/b\n"), 3000);
    ck_assert_uint_eq(limit_for("3:cpu:/a\nnonsense\n0::/\n"), UINT64_MAX);
    ck_assert_uint_eq(cgroup_memory_limit("missing", "."), UINT64_MAX);

    for (size_t i = 0; i < sizeof made / sizeof *made; i++)
        remove(made[i]);
    remove(root);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, the_tightest_cgroup_counts);
}
