#include "client/lib/channel/loan.h"
#include "client/lib/connection.h"

/* In a steady loop the next request comes sooner, so releases cost no system call of their own. */
#define RELEASE_DELAY (2 * MILLISECOND)

/* How long the thread stays for more work. */
#define LINGER SECOND

static void enter_cuda(tpier_connection *connection)
{
    while (connection->reaper.in_cuda)
        pthread_cond_wait(&connection->reaper.changed, &connection->lock);
    connection->reaper.in_cuda = true;
}

static void leave_cuda(tpier_connection *connection)
{
    connection->reaper.in_cuda = false;
    pthread_cond_broadcast(&connection->reaper.changed);
}

void reaper_drain(tpier_connection *connection)
{
    struct block_list blocks = LIST_HEAD_INITIALIZER(blocks);
    struct loan_queue loans = STAILQ_HEAD_INITIALIZER(loans);
    struct block *block;
    struct block *next;
    struct loan *loan;
    struct loan *next_loan;
    uint64_t gpus = 0;

    enter_cuda(connection);
    LIST_SWAP(&blocks, &connection->ledger.draining, block, draining_link);
    LIST_FOREACH(block, &blocks, draining_link)
        gpus |= block_gpu_mask(block);
    STAILQ_CONCAT(&loans, &connection->ledger.draining_loans);
    STAILQ_FOREACH(loan, &loans, queue_link)
    gpus |= loan_gpu_mask(loan);

    if (gpus || !STAILQ_EMPTY(&loans)) {
        /* The wait may be long, and host blocks need not share it. */
        ledger_queue_notices(connection);
        connection_send(connection);
        connection_unlock(connection);
        /* A context that has failed runs nothing any more, so the blocks are safe then too. */
        (void)!await_gpus(gpus);
        STAILQ_FOREACH_SAFE(loan, &loans, queue_link, next_loan)
        loan_finish(loan);
        connection_lock(connection);
    }
    leave_cuda(connection);
    LIST_FOREACH_SAFE(block, &blocks, draining_link, next)
        ledger_release(connection, block);
}

/* Of the idle, open segments, the next to close, or NULL. A size counts only a GPU's below it. */
static struct segment *longest_idle(struct ledger *ledger, uint64_t below)
{
    struct segment *longest = NULL;

    for (struct segment *segment = ledger_next_segment(ledger, NULL); segment;
         segment = ledger_next_segment(ledger, segment))
        if (segment_is_idle(segment) && segment_is_open(segment) &&
            (below == UINT64_MAX || (!uuid_is_host(segment->gpu) && segment->size < below)) &&
            (!longest || segment->close_at < longest->close_at))
            longest = segment;
    return longest;
}

static void close_idle_segments(tpier_connection *connection, int64_t now, uint64_t below)
{
    struct segment *segment;

    enter_cuda(connection);
    while ((segment = longest_idle(&connection->ledger, below)) && segment->close_at <= now)
        segment_close(connection, segment);
    leave_cuda(connection);
}

/* Closes the idle GPU segments that are too small for `size`, and could stand in its way. */
static void make_room(tpier_connection *connection, uint64_t size)
{
    connection_lock(connection);
    if (longest_idle(&connection->ledger, size))
        close_idle_segments(connection, NEVER, size);
    connection_unlock(connection);
}

tpier_status connection_allocate(tpier_connection *connection, struct uuid gpu, uint64_t size,
                                 struct message *request, enum message_type expected,
                                 reply_handler handler, void *context)
{
    if (!uuid_is_host(gpu))
        make_room(connection, size);

    tpier_status status = connection_call(connection, request, expected, handler, context);
    if (status != TPIER_ERR_FULL || uuid_equal(gpu, UUID_HOST))
        return status;

    /* Blocks that this process has released may still be waiting for its kernels. */
    return tpier_connection_flush(connection)
               ?: connection_call(connection, request, expected, handler, context);
}

static void reap(tpier_connection *connection, int64_t now)
{
    reaper_drain(connection);
    close_idle_segments(connection, now, UINT64_MAX);
    ledger_queue_notices(connection);
    connection_send(connection);
}

static void sleep_until(tpier_connection *connection, int64_t deadline, const bool *or_until)
{
    struct reaper *reaper = &connection->reaper;

    while (!*or_until && !reaper->stopping &&
           cond_wait_until(&reaper->changed, &connection->lock, deadline))
        continue;
}

static void *run(void *argument)
{
    tpier_connection *connection = argument;
    struct reaper *reaper = &connection->reaper;

    connection_lock(connection);
    while (!reaper->stopping) {
        bool active = reaper->woken;

        reaper->woken = false;
        reaper->state = REAPER_BUSY;
        sleep_until(connection, clock_now() + RELEASE_DELAY, &reaper->stopping);
        active |= connection_collect_abandoned(connection);
        reap(connection, clock_now());
        if (active || reaper->woken || outbox_pending(&connection->outbox))
            continue;

        const struct segment *idle = longest_idle(&connection->ledger, UINT64_MAX);
        reaper->state = REAPER_DOZING;
        sleep_until(connection, idle ? idle->close_at : clock_now() + LINGER, &reaper->woken);
        if (!reaper->woken && !idle)
            break;
    }
    if (reaper->owns_connection) {
        pthread_detach(pthread_self());
        reap(connection, NEVER);
        connection_destroy(connection);
    } else {
        reaper->state = REAPER_ENDED;
        connection_unlock(connection);
    }
    return NULL;
}

void reaper_wake(tpier_connection *connection)
{
    struct reaper *reaper = &connection->reaper;
    bool was_woken = reaper->woken;

    reaper->woken = true;
    if (reaper->state == REAPER_DOZING && !was_woken)
        pthread_cond_broadcast(&reaper->changed);
    if (reaper->state == REAPER_BUSY || reaper->state == REAPER_DOZING || reaper->stopping)
        return;

    if (reaper->state == REAPER_ENDED)
        pthread_join(reaper->thread, NULL);

    /* Without a thread, releases wait for the next request. The caller's own error must survive. */
    struct error callers = { .status = TPIER_OK };
    error_save(&callers, TPIER_ERR_SYSTEM);
    reaper->state = thread_start(&reaper->thread, run, connection) ? REAPER_ABSENT : REAPER_BUSY;
    error_restore(&callers);
}

bool reaper_take_over(tpier_connection *connection)
{
    struct reaper *reaper = &connection->reaper;

    if (!reaper->in_cuda && LIST_EMPTY(&connection->ledger.draining) &&
        !longest_idle(&connection->ledger, UINT64_MAX))
        return false;
    reaper_wake(connection);
    reaper->owns_connection = reaper->stopping = reaper->state != REAPER_ABSENT;
    pthread_cond_broadcast(&reaper->changed);
    return reaper->owns_connection;
}

void reaper_stop(tpier_connection *connection)
{
    struct reaper *reaper = &connection->reaper;

    reaper->stopping = true;
    if (reaper->state != REAPER_ABSENT) {
        pthread_cond_broadcast(&reaper->changed);
        connection_unlock(connection);
        pthread_join(reaper->thread, NULL);
        connection_lock(connection);
    }
    reap(connection, NEVER);
}
