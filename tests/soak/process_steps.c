#include "tests/soak/worker.h"

#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MOST_VISITING_STEPS = 20
};

void worker_connect(struct worker *worker)
{
    worker->connection = connect_to_daemon();
    board->tallies[TALLY_CONNECTIONS]++;
}

/* The shelf's tensors outlive the connection. */
void worker_disconnect(struct worker *worker)
{
    for (int i = 0; i < CHANNELS; i++)
        close_ends(worker, i);
    tpier_connection_release(worker->connection);
    worker->connection = NULL;
}

static void take_some_steps(struct worker *worker)
{
    for (int64_t steps = random_between(&worker->random, 0, MOST_VISITING_STEPS); steps; steps--)
        worker_step(worker);
}

/* The survivor instead uses a second connection for a while. */
void step_reconnect(struct worker *worker)
{
    if (worker->is_guest)
        return;
    if (!worker->is_survivor) {
        worker_disconnect(worker);
        worker_connect(worker);
        return;
    }

    struct worker guest = worker_new(random_next(&worker->random));
    guest.is_guest = true;
    take_some_steps(&guest);
    clear_shelf(&guest);
    worker_disconnect(&guest);
}

void await_heir(struct worker *worker)
{
    if (!worker->heir.pid)
        return;

#ifdef __SANITIZE_ADDRESS__
    /* It may have been forked while another thread had one of ASan's own locks. */
    if (!poll(&(struct pollfd){ worker->heir.socket }, 1, 500))
        kill(worker->heir.pid, SIGKILL);
#endif

    int status = -1;
    waitpid(worker->heir.pid, &status, 0);
    require(status == 0 || status == SIGKILL);
    close(worker->heir.socket);
    worker->heir.pid = 0;
}

/* Its parent meanwhile releases the same tensors, and the daemon would reuse their memory. */
__attribute__((noreturn)) static void live_as_heir(struct worker *worker)
{
    worker->is_survivor = false;
    worker->is_guest = true;
    samples_allow_cuda(false);
    usleep((useconds_t)random_between(&worker->random, 0, 10000));

    if (one_in(worker, 3)) {
        /* Without a word to the daemon. */
        for (int i = 0; i < SHELF_SIZE; i++)
            if (is_on_host(worker->shelf[i]))
                sample_verify(worker->connection, worker->shelf[i]);
        child_exit();
    }

    for (int i = 0; i < CHANNELS; i++)
        close_ends(worker, i);
    take_some_steps(worker);
    clear_shelf(worker);
    if (one_in(worker, 2))
        worker_disconnect(worker);
    child_exit();
}

void step_fork(struct worker *worker)
{
    const uint64_t seed = random_next(&worker->random);

    if (worker->is_guest)
        return;
    await_heir(worker);
    worker->heir = child_fork();
    if (!worker->heir.pid) {
        worker->random = random_seeded(seed);
        live_as_heir(worker);
    }
    board->tallies[TALLY_FORKS]++;
}
