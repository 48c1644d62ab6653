/* Three processes in turn: a producer, a consumer that asks for a transpose, and one that is
 * killed. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <tpier.h>
#include <unistd.h>

#define SIDE INT64_C(4096)
#define BYTES (SIDE * SIDE * sizeof(float))

static const DLDataType float32 = { kDLFloat, 32, 1 };
static const int64_t shape[] = { SIDE, SIDE };

static void must(tpier_status status)
{
    if (status != TPIER_OK) {
        fprintf(stderr, "demo: %s\n", tpier_last_error());
        exit(EXIT_FAILURE);
    }
}

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static float *floats_of(const tpier_tensor *tensor)
{
    void *data;

    must(tpier_tensor_data(tensor, &data));
    return data;
}

static unsigned mib_in_use(tpier_connection *connection)
{
    tpier_stats stats = { .size = sizeof stats };

    must(tpier_connection_stats(connection, &stats));
    return (unsigned)(stats.host_bytes_used >> 20);
}

static void produce(tpier_connection *connection)
{
    tpier_tensor *matrix;
    tpier_record *record;

    must(tpier_tensor_alloc(connection, float32, 2, shape, NULL, &matrix));

    float *values = floats_of(matrix);
    for (int64_t i = 0; i < SIDE * SIDE; i++)
        values[i] = (float)i;

    must(tpier_record_new(&(tpier_named_tensor){ "", matrix }, 1, NULL, 0, &record));
    must(tpier_key_put(connection, "matrix", record, NULL, NULL));
    printf("producer %d: wrote a 4096x4096 float32 matrix (64 MiB) in the daemon's memory, put it "
           "under a key, and exits\n",
           getpid());
    tpier_record_release(record);
    tpier_tensor_release(matrix);
}

static double time_get(tpier_connection *connection)
{
    const int repeats = 2000;
    const double start = now();

    for (int i = 0; i < repeats; i++) {
        tpier_record *record;

        must(tpier_key_get(connection, "matrix", NULL, &record));
        floats_of(tpier_record_find(record, ""));
        tpier_record_release(record);
    }
    return (now() - start) / repeats;
}

static void consume(tpier_connection *connection)
{
    const int repeats = 10;
    tpier_record *record;
    tpier_tensor *transposed;
    tpier_tensor *result;

    printf("consumer %d: gets the matrix without a copy, in %.0f microseconds\n", getpid(),
           time_get(connection) * 1e6);

    must(tpier_key_get(connection, "matrix", NULL, &record));
    must(tpier_tensor_permute(tpier_record_find(record, ""), 2, NULL, &transposed));
    must(tpier_tensor_alloc(connection, float32, 2, shape, NULL, &result));

    const double start = now();
    for (int i = 0; i < repeats; i++)
        must(tpier_tensor_copy(result, transposed, NULL));
    const double seconds = (now() - start) / repeats;

    const float *values = floats_of(result);
    for (int64_t i = 0; i < SIDE * SIDE; i++) {
        const int64_t origin = i % SIDE * SIDE + i / SIDE;

        if (values[i] != (float)origin) {
            fputs("demo: the transpose is wrong\n", stderr);
            exit(EXIT_FAILURE);
        }
    }
    printf("consumer %d: the daemon transposed it in %.1f ms (%.1f GB/s), and every element is "
           "right\n",
           getpid(), seconds * 1e3, BYTES / seconds / 1e9);
    tpier_tensor_release(result);
    tpier_tensor_release(transposed);
    tpier_record_release(record);
}

static void die_holding_memory(tpier_connection *connection)
{
    tpier_tensor *tensor;

    must(tpier_tensor_alloc(connection, float32, 2, shape, NULL, &tensor));
    printf("victim   %d: allocates more, so that %u MiB are in use, and gets SIGKILL\n", getpid(),
           mib_in_use(connection));
    raise(SIGKILL);
}

static void run_process(void (*role)(tpier_connection *), int expected_status)
{
    tpier_connection *connection;
    int status;

    if (fork() == 0) {
        must(tpier_connection_open(NULL, &connection));
        role(connection);
        tpier_connection_release(connection);
        exit(EXIT_SUCCESS);
    }
    if (wait(&status) < 0 || status != expected_status)
        exit(EXIT_FAILURE);
}

int main(void)
{
    tpier_connection *connection;

    setlinebuf(stdout);
    run_process(produce, 0);
    run_process(consume, 0);
    run_process(die_holding_memory, SIGKILL);

    must(tpier_connection_open(NULL, &connection));
    printf("afterwards: %u MiB are in use", mib_in_use(connection));
    must(tpier_key_delete(connection, "matrix"));
    printf(", and %u MiB once the key is deleted\n", mib_in_use(connection));
    tpier_connection_release(connection);
    return EXIT_SUCCESS;
}
