/* A daemon's clients, and a connection's waiting requests. */
#include "tests/limits/limits.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

START_TEST(a_connection_has_up_to_1024_waiting_requests)
{
    const struct message wait = { .type = MSG_GET,
                                  .get = { span_of_string("key"), 0, TPIER_FOREVER } };
    tpier_tensor *tensor = filled(connection, 1, 0);
    const uint64_t first = raw.last_id + 1;

    for (int i = 0; i < 1024; i++)
        raw_send(&raw, wait, -1);
    assert_daemon_refuses(wait, "the limit of 1024 unanswered requests on a connection");

    raw_send(&raw, (struct message){ .type = MSG_CANCEL, .cancel.request = first }, -1);
    assert_refusal(raw_receive(&raw), MSG_FAILED, TPIER_ERR_INTERRUPTED, "cancelled");

    const uint64_t version = put(connection, "key", tensor);
    for (uint64_t id = first + 1; id < first + 1024; id++) {
        const struct message reply = raw_receive(&raw);

        require(reply.type == MSG_RECORD && reply.id == id && reply.record.version == version);
    }
    assert_ok(tpier_key_delete(connection, "key"));
    tpier_tensor_release(tensor);
}
END_TEST

static sem_t answered;

static void *await_key(void *status)
{
    tpier_record *record = NULL;

    *(tpier_status *)status = tpier_key_get(
        connection, "key", TPIER_OPTIONS(tpier_get_options, .timeout = TPIER_FOREVER), &record);
    tpier_record_release(record);
    sem_post(&answered);
    return NULL;
}

/* Until the put, only a refusal can end a wait, and that comes once all the others are waiting. */
START_TEST(up_to_1024_threads_wait_on_one_connection)
{
    static pthread_t threads[1025];
    static tpier_status outcomes[1025];
    tpier_tensor *tensor = filled(connection, 1, 0);
    pthread_attr_t small_stack;
    int served = 0;

    sem_init(&answered, 0, 0);
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, 256 * KIB);
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        require(pthread_create(&threads[i], &small_stack, await_key, &outcomes[i]) == 0);
    pthread_attr_destroy(&small_stack);

    sem_wait(&answered);
    put(connection, "key", tensor);
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
        pthread_join(threads[i], NULL);
        require(outcomes[i] == TPIER_OK || outcomes[i] == TPIER_ERR_LIMIT);
        served += outcomes[i] == TPIER_OK;
    }
    ck_assert_int_eq(served, 1024);
    assert_ok(tpier_key_delete(connection, "key"));
    tpier_tensor_release(tensor);
}
END_TEST

/* A process that has so many connections, each of which has got the key, until it is killed. */
static struct child gather_crowd(unsigned count, uint64_t version)
{
    const struct message get = { .type = MSG_GET, .get.key = span_of_string("key") };
    struct child child = child_fork();

    if (child.pid) {
        child_await_signal(&child);
        return child;
    }
    while (count--) {
        struct raw client = raw_greeted();

        require(raw_call(&client, get).record.version == version);
        fd_close(&client.segment_fd);
    }
    child_signal(&child);
    for (;;)
        pause();
}

static void assert_no_client_fits(const char *refusal)
{
    const tpier_connection_options options = { .size = sizeof options, .socket = socket_path };
    struct raw stranger = raw_connect();
    tpier_connection *extra;

    assert_cut_off(&stranger, TPIER_ERR_LIMIT, refusal);
    raw_close(&stranger);
    assert_fails(tpier_connection_open(&options, &extra), TPIER_ERR_LIMIT, refusal);
    assert_fails(tpier_channel_anchor(connection, "c", &(int){ 0 }), TPIER_ERR_LIMIT, refusal);
}

/* The clients are this process's one, and two crowds. */
static const struct {
    rlim_t descriptors;
    unsigned clients;
    unsigned first_crowd;
} full_houses[] = { { 4160, 4096, 4095 }, { 100, 50, 26 }, { 100, 50, 25 } };

START_TEST(a_daemon_has_up_to_4096_clients)
{
    const rlim_t descriptors = full_houses[_i].descriptors;
    const unsigned most = full_houses[_i].clients;
    const unsigned first_crowd = full_houses[_i].first_crowd;
    char refusal[64];

    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){ descriptors, descriptors }) < 0)
        skip_test("the hard limit on descriptors is too low");
    raw_close(&raw);
    tpier_connection_release(connection);
    ck_assert_int_eq(daemon_end(SIGTERM), 0);

    connection = connect_to_daemon();
    tpier_tensor *tensor = filled(connection, 1, 3);
    const uint64_t version = put(connection, "key", tensor);
    tpier_tensor_release(tensor);
    tpier_connection_release(connection); /* or each fork would be a client too */

    struct child first = gather_crowd(first_crowd, version);
    struct child second = gather_crowd(most - 1 - first_crowd, version);
    connection = connect_to_daemon();
    ck_assert_uint_eq(stats_of(connection).clients, most);

    snprintf(refusal, sizeof refusal, "its limit of %u clients", most);
    assert_no_client_fits(refusal);
    snprintf(refusal, sizeof refusal, "; pid %d has %u", first.pid, first_crowd);
    ck_assert((strstr(tpier_last_error(), refusal) != NULL) == (first_crowd > most / 2));

    tensor = get(connection, "key");
    ck_assert(is_filled(connection, tensor, 3));
    tpier_tensor_release(tensor);
    assert_ok(tpier_key_delete(connection, "key"));

    child_kill(&first);
    child_kill(&second);
    eventually(stats_of(connection).clients == 1);
    raw = raw_greeted();
}
END_TEST

void add_connection_tests(TCase *tests)
{
    tcase_add_test(tests, a_connection_has_up_to_1024_waiting_requests);
    tcase_add_test(tests, up_to_1024_threads_wait_on_one_connection);
    tcase_add_loop_test(tests, a_daemon_has_up_to_4096_clients, 0, ARRAY_SIZE(full_houses));
}
