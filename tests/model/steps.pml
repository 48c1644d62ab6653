/*
 * How steps are written. A plain statement is a step, and touches at most one word of the ring.
 * What else shares an `atomic` with it is local, or is a promise being checked. The exceptions are
 * lease_slot(), and guards that stand for polling.
 *
 * Promela has no stack, so each process declares the variables of the functions that it calls.
 * They are zeroed after their last use, or states would differ by values that nothing reads.
 */

byte deaths;

/* Dying after a read is the same as dying before it, so a member can die after each write. */
#if DEATHS
#define MAY_DIE if :: mortal && deaths < DEATHS -> deaths++; goto died :: true fi
#else
#define MAY_DIE skip
#endif

#define WRITE(statements) atomic { statements; MAY_DIE }

/* Compare-and-swap, with what else happens in the same step if it succeeds. */
#define SWAP(word, old, new, on_success) \
    if :: word == old -> word = new; swapped = true; on_success :: else -> swapped = false fi
