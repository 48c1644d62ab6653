/* Daemons under the stand-in service manager of tests/manager/, which restarts them. */
#pragma once

#include "tests/support/daemon.h"

/*
 * Starts the manager, on socket_path. It takes the place of the test's daemon, so daemon_pid is its
 * pid. Skips the test in a build without systemd.
 */
void manager_start(int room);

/* For the daemons that start from now on, one to a line. */
void manager_set_arguments(const char *lines);

/* From now on, a daemon may exit with 1 without failing the test. */
void manager_allow_failures(void);

/* While it is paused, it stores nothing and starts no daemon. */
void manager_pause(void);
void manager_resume(void);

/* The daemon that runs now, or 0. The manager starts one only for a client. */
pid_t managed_pid(void);

/* Returns once that daemon has ended. */
void managed_kill(int signal_number);

/* How many stored files have a name that begins so. */
int count_stored(const char *prefix);

/* Opens the only such file. */
int open_stored(const char *prefix);

/* Says what a daemon would, and waits for it to take effect. Takes `fd` (-1 for none). */
void manager_notify(const char *message, int fd);

/* All that the daemons have logged. Valid until the next call. */
const char *managed_log(void);

/* Starts a manager with ample room, whose daemons have these arguments, and connects. */
tpier_connection *connect_managed(const char *arguments);

/* Keys of one tensor whose bytes are all alike. */
#define PUT(...) TPIER_OPTIONS(tpier_put_options, __VA_ARGS__)
uint64_t put_filled(tpier_connection *connection, const char *key, int64_t size, int value,
                    const tpier_put_options *options);
void assert_key(tpier_connection *connection, const char *key, int value);
void assert_absent(tpier_connection *connection, const char *key);
