/*
 * A thread that plays a daemon on a socket. For each request it sends steps until one is a reply,
 * and it hangs up when they run out, so no call waits for ever.
 */
#pragma once

#include "tests/fuzz/steps.h"

/* Gives the socket's path. */
const char *script_listen(void);

/* For the next connection. Any later ones are closed at once, until script_end(). */
void script_begin(struct reader steps);

/* Once the client has closed its connection. */
void script_end(void);
