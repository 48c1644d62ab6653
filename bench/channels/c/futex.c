/* The floor for a sleeping receiver: one element and a futex, in one cache line. Ping-pong only. */
#include "bench/channels/c/link.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

struct mailbox {
    atomic_uint sent;
    float element;
    atomic_uint ends;
};

static struct mailbox *outbox;
static struct mailbox *inbox;
static unsigned taken;

static struct mailbox *mailbox_open(const char *name)
{
    int fd = shm_open(name, O_RDWR | O_CREAT, 0600);
    if (fd < 0 || ftruncate(fd, sizeof(struct mailbox)) < 0)
        fail(name, strerror(errno));

    struct mailbox *box = mmap(NULL, sizeof *box, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (box == MAP_FAILED)
        fail(name, strerror(errno));
    close(fd);
    if (atomic_fetch_add(&box->ends, 1) == 1)
        shm_unlink(name);
    return box;
}

void sender_open(const char *link, const struct link_options *options)
{
    (void)options;
    outbox = mailbox_open(link);
}

float *sender_obtain(void)
{
    return &outbox->element;
}

void sender_send(void)
{
    atomic_fetch_add(&outbox->sent, 1);
    syscall(SYS_futex, &outbox->sent, FUTEX_WAKE, 1);
}

void sender_forward(void)
{
    fail("a futex", "it cannot forward");
}

void receiver_open(const char *link, const struct link_options *options)
{
    (void)options;
    inbox = mailbox_open(link);
}

const float *receiver_take(void)
{
    while (atomic_load(&inbox->sent) == taken)
        syscall(SYS_futex, &inbox->sent, FUTEX_WAIT, taken, NULL);
    return &inbox->element;
}

void receiver_drop(void)
{
    taken++;
}

void ends_close(void)
{
}
