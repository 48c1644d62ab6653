/*
 * Runs each test of the host's kernels on each set of them, and reports in TAP. It needs only libc,
 * unlike the other suites, so that a cross compiler alone can build it.
 */
#include "tests/kernels/trial.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define TEST(function)      \
    {                       \
#function, function \
    }

static const struct test {
    const char *name;
    void (*run)(const struct tile_kernels *kernels);
} tests[] = {
    TEST(random_layouts_reach_every_kernel),
    TEST(transposes_at_the_edges_of_squares_and_tiles),
    TEST(cells_of_every_size_at_every_alignment),
    TEST(channels_interleave_split_and_reverse),
    TEST(every_pair_of_types_converts_as_defined),
    TEST(random_layouts_convert_scale_and_shift),
    TEST(the_callers_float_mode_neither_counts_nor_changes),
};

void fail(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(EXIT_FAILURE);
}

/* In a process of its own, so that a fault fails one test. */
static pid_t start(const struct test *test, const struct tile_kernels *kernels)
{
    const pid_t child = fork();

    if (child == 0) {
        test->run(kernels);
        exit(EXIT_SUCCESS);
    }
    return child;
}

static bool report(pid_t child, const struct test *test, const char *set)
{
    int status = -1;
    const bool passed = child > 0 && waitpid(child, &status, 0) == child && status == 0;

    printf("%s - %s: %s\n", passed ? "ok" : "not ok", set, test->name);
    return passed;
}

int main(void)
{
    const struct tile_kernels *best = tile_kernels_best();
    const bool has_vector = best != &tile_kernels_portable;
    bool passed = true;

    setlinebuf(stdout);
    printf("1..%zu\n", 2 * ARRAY_SIZE(tests));
    for (const struct test *test = tests; test < tests + ARRAY_SIZE(tests); test++) {
        const pid_t portable = start(test, &tile_kernels_portable);

        if (has_vector)
            passed &= report(start(test, best), test, "vector");
        else
            printf("ok - vector: %s # SKIP this CPU has no vector kernels\n", test->name);
        passed &= report(portable, test, "portable");
    }
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
