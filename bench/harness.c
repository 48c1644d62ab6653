#include "bench/harness.h"

#include "util/system.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static bool target_missed;

void must_succeed(tpier_status status, const char *call)
{
    if (!status)
        return;
    fprintf(stderr, "bench: %s: %s\n", call, tpier_last_error());
    exit(EXIT_FAILURE);
}

struct daemon daemon_start(void)
{
    struct daemon daemon = { .directory = "/tmp/tpier-bench-XXXXXX" };
    char socket[64];

    snprintf(socket, sizeof socket, "%s/socket", mkdtemp(daemon.directory) ?: "");
    daemon.pid = fork();
    if (daemon.pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);
        execl(TPIERD, TPIERD, "--socket", socket, NULL);
        _exit(EXIT_FAILURE);
    }

    const tpier_connection_options *options =
        TPIER_OPTIONS(tpier_connection_options, .socket = socket);
    tpier_status status = TPIER_ERR_CONNECTION;
    for (int tries = 0; status && tries < 500; tries++) {
        usleep(10000);
        status = tpier_connection_open(options, &daemon.connection);
    }
    must(status);
    return daemon;
}

void daemon_stop(struct daemon *daemon)
{
    char lock[64];

    must(tpier_connection_stop_daemon(daemon->connection));
    tpier_connection_release(daemon->connection);
    waitpid(daemon->pid, NULL, 0);
    snprintf(lock, sizeof lock, "%s/socket.lock", daemon->directory);
    unlink(lock);
    rmdir(daemon->directory);
}

double resident_mib(pid_t pid)
{
    char text[128] = "";

    snprintf(text, sizeof text, "/proc/%d/statm", pid);

    FILE *file = fopen(text, "r");
    if (!file || !fgets(text, sizeof text, file))
        exit(EXIT_FAILURE);
    fclose(file);
    return strtod(strchr(text, ' '), NULL) * (double)sysconf(_SC_PAGESIZE) / MIB;
}

void run_on_cpu(pid_t thread, int index)
{
    static cpu_set_t all;
    cpu_set_t chosen;

    if (!CPU_COUNT(&all))
        sched_getaffinity(0, sizeof all, &all);
    CPU_ZERO(&chosen);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &all) && (index == ALL_CPUS || seen++ == index % CPU_COUNT(&all)))
            CPU_SET(cpu, &chosen);
    sched_setaffinity(thread, sizeof chosen, &chosen);
}

static int compare_times(const void *a, const void *b)
{
    return COMPARE(*(const int64_t *)a, *(const int64_t *)b);
}

void race(struct contender *a, struct contender *b, int bursts, int calls_per_burst)
{
    struct contender *const both[] = { a, b };
    const size_t count = (size_t)bursts * (size_t)calls_per_burst;
    int64_t *times[] = { calloc(count, sizeof(int64_t)), calloc(count, sizeof(int64_t)) };

    /* The first burst only warms up. */
    for (int burst = -1; burst < bursts; burst++) {
        for (int side = 0; side < 2; side++) {
            for (int call = 0; call < calls_per_burst; call++) {
                int64_t start = clock_now();

                both[side]->run(both[side]->context);
                times[side][MAX(burst, 0) * calls_per_burst + call] = clock_now() - start;
            }
        }
    }
    for (int side = 0; side < 2; side++) {
        const size_t middle = count / 2;
        const size_t tail = count * 99 / 100;

        qsort(times[side], count, sizeof(int64_t), compare_times);
        both[side]->median = (double)times[side][middle] / SECOND;
        both[side]->p99 = (double)times[side][tail] / SECOND;
        free(times[side]);
    }
}

void verdict(bool met, const char *target)
{
    printf("  %s: %s\n", met ? "met" : "MISSED", target);
    target_missed |= !met;
}

bool all_targets_met(void)
{
    return !target_missed;
}

void *data_of(const tpier_tensor *tensor)
{
    void *data = NULL;

    must(tpier_tensor_data(tensor, &data));
    return data;
}

void put_tensor(tpier_connection *connection, const char *key, tpier_tensor *tensor)
{
    tpier_record *record = NULL;

    must(tpier_record_new(&(tpier_named_tensor){ "", tensor }, 1, NULL, 0, &record));
    must(tpier_key_put(connection, key, record, NULL, NULL));
    tpier_record_release(record);
}
