/* Starts the senders, and whoever the scenario lists in CAST. */

#define ALL 0 /* as `keep_last` */

inline describe_receiver(who, its_group_name, its_keep_last) {
    receivers[who].group_name = its_group_name;
    receivers[who].kept = its_keep_last
}

/* A group that is there from the start has its name for its index. */
inline add_member(who, its_group, its_keep_last) {
    describe_receiver(who, its_group, its_keep_last);
    receivers[who].group = its_group;
    live_groups = live_groups | BIT(its_group);
    groups[its_group].keep_last = its_keep_last;
    ring_group_add(its_group, who);
    had_receiver = true
}

/* Its member never takes a step. */
inline add_idle_group(who, its_group, its_keep_last) {
    add_member(who, its_group, its_keep_last);
    idle_groups = idle_groups | BIT(its_group)
}

/* Another thread closes the end of a group's only member. */
proctype closer(byte who) {
    ask(LEAVE, who)
}

inline start_receiver(who, its_group, its_keep_last, manner) {
    add_member(who, its_group, its_keep_last);
    run receiver(who, manner, its_group);
    if
    :: manner == UNTIL_EXPELLED -> run closer(who)
    :: else
    fi
}

inline start_second_thread(who) {
    run receiver(who, SECOND_THREAD, receivers[who].group)
}

inline start_late_receiver(who, its_group_name, its_keep_last, manner) {
    describe_receiver(who, its_group_name, its_keep_last);
    run receiver(who, manner, AT_ANY_TIME)
}

/* It joins once the group of that name has no members. */
inline start_successor(who, its_group_name, its_keep_last) {
    describe_receiver(who, its_group_name, its_keep_last);
    run receiver(who, TO_THE_END, AFTER_ITS_NAMESAKE)
}

init {
    RECLAIMER_VARIABLES;

    atomic {
        CAST;
#ifndef OPENING_LATE
        senders = SENDERS * ONE_OPEN;
#endif
        run sender(0);
#if SENDERS > 1
        run sender(1)
#endif
    };
    reclaim_everything()
}
