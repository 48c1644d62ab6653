/* Publishing. The record is in the slots `first` and, with TWO_SLOTS, `second`. */

#define PUBLISH_VARIABLES byte tail, old_entry
#define FORGET_PUBLISH tail = 0; old_entry = 0

/* It writes only what the scenario reads. */
inline ring_slot_describe() {
#ifdef TWO_SLOTS
    WRITE(slots[first].second = second);
#endif
#ifdef WRITABLE
    WRITE(slots[first].is_private = true);
#endif
    skip
}

/* A slot is always its own head unless records have two. */
inline mark_sent(value) {
#ifdef TWO_SLOTS
    WRITE(slots[first].head = first);
    WRITE(slots[first].sent_until = value);
    WRITE(slots[second].head = first);
    WRITE(slots[second].sent_until = value)
#else
    WRITE(slots[first].sent_until = value)
#endif
}

/* Sets `blocked` if there was no room. Callers retry after RING_CONTENDED, so there is no bound. */
inline ring_publish() {
    do
    :: tail = ring_tail;
       old_entry = entry_at(tail);
       if
       :: entry_age(old_entry, tail) >= 0 ->
#ifndef WITHOUT_HELPING
          WRITE(pass_tail(tail); FORGET_PUBLISH)
#else
          atomic { ring_tail != tail -> FORGET_PUBLISH }
#endif
       :: else ->
          if
          :: tail >= room_until -> ring_survey()
          :: else
          fi;
          if
          :: tail >= room_until -> blocked = true; break
          :: else
          fi;
          mark_sent(tail + 1);
#ifdef WITHOUT_SWAPPING_ENTRY
          old_entry = entry_at(tail);
#endif
          WRITE(SWAP(entry_at(tail), old_entry, ENTRY(tail, first),
                     note_published(me, number, tail));
                old_entry = 0);
          if
          :: atomic { swapped -> pass_tail(tail); swapped = false; blocked = false; MAY_DIE };
             break
          :: else -> tail = 0; mark_sent(0)
          fi
       fi
    od;
    FORGET_PUBLISH
}
