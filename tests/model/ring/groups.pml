/* The daemon's operations on groups. */

#define move_cursor(group, position, note) \
    cursor = groups[group].cursor; \
    atomic { groups[group].cursor = cursor - POSITION_OF(cursor) + position; cursor = 0; note }

/* The group is owed every record from the moment that it is live and has a cursor. */
inline note_started(group) {
    PROMISE(end <= n_published, missing);
    PROMISE(end >= published_before_join, repeated);
    owed[group] = end;
    published_before_join = 0;
    end = 0
}

inline ring_group_start(group, its_keep_last) {
    atomic { groups[group].keep_last = its_keep_last; published_before_join = n_published };
#if defined(WITHOUT_LIVE_BEFORE_END)
    end_of(end);
    move_cursor(group, end, note_started(group));
    live_groups = live_groups | BIT(group)
#else
    live_groups = live_groups | BIT(group);
#ifndef WITHOUT_TRUE_END
    end_of(end);
#else
    end = ring_tail;
#endif
    move_cursor(group, end, note_started(group))
#endif
}

#define ring_group_occupy(group, its_keep_last) groups[group].keep_last = its_keep_last

#ifndef WITHOUT_GENERATIONS
#define expel_members(group) groups[group].cursor = groups[group].cursor + ONE_GENERATION
#else
#define expel_members(group) skip
#endif

inline ring_group_vacate(group, its_keep_last) {
    expel_members(group);
#ifndef WITHOUT_HOLDING_UP_BEFORE_END
    groups[group].keep_last = 0;
    end_of(end);
#else
    end_of(end);
    groups[group].keep_last = 0;
#endif
    end = next_for(groups[group].cursor, its_keep_last, end);
    move_cursor(group, end, note_skipped_to(group, end, its_keep_last));
    end = 0
}

inline ring_group_end(group) {
    expel_members(group);
    live_groups = live_groups & ~BIT(group)
}

#define ring_group_add(group, receiver) \
    groups[group].members = groups[group].members | BIT(receiver)
#define ring_group_remove(group, receiver) \
    groups[group].members = groups[group].members & ~BIT(receiver)

/* Only a vacant group is asked, and it has no `keep_last`. */
inline ring_group_unread(group, unread) {
    cursor = groups[group].cursor;
    end_of(end);
    unread = (end > POSITION_OF(cursor) -> end - POSITION_OF(cursor) : 0);
    cursor = 0;
    end = 0
}
