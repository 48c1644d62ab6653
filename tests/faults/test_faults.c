/*
 * Fails a scenario's first call, then its second, and so on until a run meets no fault: in the
 * library, and in the daemon. Each run has a new client process and a new daemon, so that whatever
 * is done only once fails too. Under ASan, both also look for leaked bytes as they exit.
 */
#include "tests/faults/faults.h"
#include "tests/faults/scenarios.h"
#include "tests/support/places.h"
#include "util/system.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

enum {
    LEAST_STEPS = 10 /* or the wrapping does not work */
};

static struct fault *fault;
static char step_name[200];

#define expect(condition)                                                                          \
    ((condition) ? (void)0                                                                         \
                 : (void)ck_abort_msg("%s (%s): not so: %s; the last error was \"%s\"", step_name, \
                                      fault->failed_call, #condition, tpier_last_error()))

static bool is_segment(const char *target)
{
    return strstr(target, "memfd:tensorpier ") || strstr(target, "memfd:tensorpier-pinned ");
}

/* Not those that the daemon keeps for a while, or for good. */
static int count_daemons_files(void)
{
    char path[300];
    char target[200];
    int count = 0;

    snprintf(path, sizeof path, "/proc/%d/fd", daemon_pid);

    DIR *listing = opendir(path);
    require(listing);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const ssize_t size = readlinkat(dirfd(listing), entry->d_name, target, sizeof target - 1);

        target[MAX(size, 0)] = '\0';
        count += size > 0 && !is_segment(target) && !strstr(target, "lifeline") &&
                 !strstr(target, "simulated-gpu");
    }
    closedir(listing);
    return count;
}

static int count_mappings(pid_t pid, const char *name)
{
    char line[400];
    int count = 0;

    snprintf(line, sizeof line, "/proc/%d/maps", pid);

    FILE *maps = fopen(line, "re");
    require(maps);
    while (fgets(line, sizeof line, maps))
        count += strstr(line, name) != NULL;
    fclose(maps);
    return count;
}

#define expect_soon(condition)                               \
    for (int tries = 0; !(condition); tries++, usleep(1000)) \
    expect(tries < 30000 || (condition))

static void connect_and_run(const struct scenario *scenario)
{
    tpier_connection *connection = NULL;
    tpier_status status =
        tpier_connection_open(TPIER_OPTIONS(tpier_connection_options, .socket = socket_path),
                              &connection)
            ?: scenario->run(connection, scenario->device);

    expect(!status || (*tpier_last_error() && !fault->countdown));
    expect(status != TPIER_ERR_TIMEOUT && status != TPIER_ERR_DAMAGED);
    tpier_connection_release(connection);
}

static void play_client(const struct scenario *scenario, int step)
{
    const int files = count_fds(getpid());

    fault->countdown = step;
    connect_and_run(scenario);
    fault->countdown = 0;
    expect_soon(!count_mappings(getpid(), "memfd:tensorpier"));
    if (scenario->device.device_type == kDLCPU) /* a driver keeps files of its own */
        expect_soon(count_fds(getpid()) == files);
#ifdef __SANITIZE_ADDRESS__
    expect(!__lsan_do_recoverable_leak_check());
#endif
}

static bool is_empty(tpier_connection *observer)
{
    const tpier_stats stats = stats_of(observer);

    return stats.clients == 1 && !stats.keys && !stats.channels && !stats.blocks &&
           !stats.host_bytes_used && !stats.pinned_bytes_used && !stats.device_bytes_used;
}

static bool tidy_up(tpier_connection *observer)
{
    (void)!tpier_key_delete(observer, SCENARIO_NAME);
    (void)!tpier_channel_delete(observer, SCENARIO_NAME);
    return is_empty(observer);
}

/* Returns whether the run met its fault. */
static bool run_step(const struct scenario *scenario, int step)
{
    tpier_connection *observer = connect_to_daemon();

    expect_soon(is_empty(observer));

    const int files = count_daemons_files();
    tpier_connection_release(observer);

    struct child client = child_fork();
    if (!client.pid) {
        play_client(scenario, step);
        child_exit();
    }
    child_join(&client);

    observer = connect_to_daemon();
    expect_soon(tidy_up(observer));
    expect_soon(count_daemons_files() <= files);
    expect(!count_mappings(daemon_pid, "tensorpier-channel"));
    tpier_connection_release(observer);
    expect(daemon_end(SIGTERM) == 0);
    return fault->failed_call[0];
}

static void fail_every_step(const struct scenario *scenario, bool in_daemon)
{
    char path[100];
    int step = 1;

    if (scenario->device.device_type != kDLCPU) {
        require_simulator("a real driver takes too long to start, for each step");
        require_slow();
    }
    snprintf(path, sizeof path, "%s/fault", test_directory);
    fault = fault_map(path);
    if (in_daemon) {
        setenv(FAULT_FILE_VARIABLE, path, true);
        daemon_program = find_built("tests/faults/tpierd-faulty");
    } else {
        own_fault = fault;
    }

    for (;; step++) {
        snprintf(step_name, sizeof step_name, "%s, step %d", scenario->name, step);
        fault->failed_call[0] = '\0';
        if (!run_step(scenario, step))
            break;
    }
    ck_assert_int_gt(step, LEAST_STEPS);
}

START_TEST(each_step_of_the_library_may_fail)
{
    fail_every_step(&scenarios[_i], false);
}
END_TEST

START_TEST(each_step_of_the_daemon_may_fail)
{
    fail_every_step(&scenarios[_i], true);
}
END_TEST

void add_tests(TCase *tests)
{
    use_daemons(tests);
    tcase_add_loop_test(tests, each_step_of_the_library_may_fail, 0, N_SCENARIOS);
    tcase_add_loop_test(tests, each_step_of_the_daemon_may_fail, 0, N_SCENARIOS);
}
