/* Alarms, and the kernel's side of a futex. */

/* Each thread has a bit: receivers 0 to 2, their second threads 3 to 5, and senders 6 and 7. */
byte in_futex;
#define THREADS_OF(receivers) ((receivers) | (receivers) << 3)
#define SENDER_THREAD(sender) BIT(6 + (sender))
#define SENDER_THREADS (SENDER_THREAD(0) | SENDER_THREAD(1))
#define wake(threads) in_futex = in_futex & ~(threads)

/*
 * A sleep's time limit is for mending what a halted process left undone. So each thread may reach
 * it once after each such halt, and a wake-up that is lost in any other way leaves it stuck.
 */
byte may_time_out;

inline note_halt() {
#if defined(SLEEPING) && !defined(WITHOUT_TIME_LIMIT)
    may_time_out = 255
#else
    skip
#endif
}

#define ALARM_VARIABLES byte unrung, seen, groups_left
#define FORGET_ALARM unrung = 0; seen = 0; groups_left = 0

inline ring_set_sender_alarm() {
    WRITE(senders_bell = senders_bell | SOMEONE_SLEEPS; unrung = senders_bell)
}

inline ring_set_receiver_alarm(receiver) {
    WRITE(sleeping_receivers = sleeping_receivers | BIT(receiver); unrung = sleeping_receivers)
}

inline ring_sleep(word, sleeper) {
    atomic { in_futex = (word == unrung -> in_futex | sleeper : in_futex); unrung = 0 };
    if
    :: !(in_futex & sleeper)
    :: atomic {
           timeout && (may_time_out & sleeper) ->
           may_time_out = may_time_out & ~sleeper;
           wake(sleeper)
       }
    fi
}

/* Sets `swapped` if the alarm was set. */
inline ring_clear_receiver_alarm(receiver) {
    if
    :: sleeping_receivers & BIT(receiver) ->
       WRITE(swapped = (sleeping_receivers & BIT(receiver)) != 0;
             sleeping_receivers = sleeping_receivers & ~BIT(receiver))
    :: else -> swapped = false
    fi
}

inline ring_wake_senders() {
#ifdef SLEEPING
    if
    :: atomic { senders_bell & SOMEONE_SLEEPS -> seen = senders_bell };
       WRITE(SWAP(senders_bell, seen, seen + 1, skip); seen = 0);
       if
       :: WRITE(swapped -> wake(SENDER_THREADS); swapped = false)
       :: else
       fi
    :: else
    fi
#else
    skip
#endif
}

/* Sets `swapped` if it was. */
inline wake_if_asleep(receiver) {
    ring_clear_receiver_alarm(receiver);
    if
    :: WRITE(swapped -> wake(THREADS_OF(BIT(receiver))))
    :: else
    fi
}

inline ring_wake_group(group) {
    seen = sleeping_receivers;
    seen = seen & groups[group].members;
    do
    :: seen ->
       wake_if_asleep(LOWEST_BIT(seen));
       seen = (swapped -> 0 : seen & (seen - 1));
       swapped = false
    :: else -> break
    od;
    skip
}

inline ring_wake_receivers() {
#ifdef SLEEPING
    if
    :: sleeping_receivers -> groups_left = live_groups
    :: else
    fi;
    do
    :: groups_left ->
       ring_wake_group(LOWEST_BIT(groups_left));
       groups_left = groups_left & (groups_left - 1)
    :: else -> break
    od;
#endif
    skip
}

inline ring_wake_all() {
#if defined(SLEEPING) && !defined(WITHOUT_WAKE_ALL)
    ring_wake_senders();
    if
    :: atomic { sleeping_receivers -> sleeping_receivers = 0 }; wake(THREADS_OF(7))
    :: else
    fi
#else
    skip
#endif
}
