/* A KV link whose source dies and is replaced, while its target goes on receiving.
 *
 * A request has two pages, so that a death can fall between its slots, even under the lock. Memory
 * is sequentially consistent here: kv_slots.pml has the ordering. -DFAULT=n plants a fault. */

#define OLD_SOURCE_NOT_FENCED_OFF 1
#define REPAIR_WITHOUT_THE_LOCK 2
#define KEEP_ALL_THAT_IS_READY 3
#define KEEP_ALL_THAT_HAS_A_RECORD 4
#define FREE_WHAT_IS_BEING_READ 5
#define KEEP_NOTHING 6
#define LEAVE_WHAT_IS_BEING_WRITTEN 7

#define FREE 0
#define WRITING 1
#define READY 2
#define READING 3

#define NOBODY 0
#define SOURCE 1
#define TARGET 2

/* Place p is slots 2p and 2p + 1. It has one record, which is a request or 0. */
byte state[4], holds[4], data[4], record[2];
byte lock;
bool dead;

/* The truth, which only assertions read. */
mtype = { unsent, waiting, taken, dropped };
mtype fate[5] = unsent;

#define CHECK(name, condition) d_step { name = (condition); assert(name) }
hidden byte request_is_whole, whole_requests_are_kept, nothing_leaks;

#define BOTH(p, s) (state[2 * (p)] == (s) && state[2 * (p) + 1] == (s))
#define LISTED(r) ((record[0] == r && BOTH(0, READY)) || (record[1] == r && BOTH(1, READY)))
#define KEPT(r) (fate[r] != waiting || LISTED(r))

/* A source sends two requests, and may release the first. */
inline send_from(first) {
  for (request : first .. first + 1) {
    atomic { lock == NOBODY; lock = SOURCE };
    p = (BOTH(0, FREE) -> 0 : (BOTH(1, FREE) -> 1 : 2));
    if
    :: p == 2 -> lock = NOBODY
    :: else ->
       /* Slots count as ready until the first hold of the lock ends. */
       atomic { holds[2 * p] = request; holds[2 * p + 1] = request; state[2 * p] = READY };
       state[2 * p + 1] = READY;
       atomic { state[2 * p] = WRITING; state[2 * p + 1] = WRITING; lock = NOBODY };
       data[2 * p] = request;
       data[2 * p + 1] = request;
       atomic { lock == NOBODY; lock = SOURCE; state[2 * p] = READY };
       state[2 * p + 1] = READY;
       atomic { record[p] = request; fate[request] = waiting };
       lock = NOBODY;
       if
       :: request == 1 ->
          atomic { lock == NOBODY; lock = SOURCE };
          if
          :: record[p] == request && BOTH(p, READY) ->
             atomic { fate[request] = dropped; state[2 * p + 1] = FREE };
             atomic { state[2 * p] = FREE; record[p] = 0 }
          :: else
          fi;
          lock = NOBODY
       :: true
       fi
    fi
  }
}

active proctype OldSource() {
  byte request, p;
  { send_from(1) } unless { dead }
}

/* A receive finds a request by its slots, and gives BROKEN if it cannot have the lock. */
active proctype Target() {
  byte p, request;
end:
  do
  :: atomic {
       lock == NOBODY && (state[0] == READY || state[2] == READY);
       lock = TARGET;
       if :: state[0] == READY -> p = 0 :: state[2] == READY -> p = 1 fi;
       request = holds[2 * p];
       CHECK(request_is_whole, BOTH(p, READY))
     };
     state[2 * p] = READING;
     atomic { state[2 * p + 1] = READING; fate[request] = taken; lock = NOBODY };
     CHECK(request_is_whole, data[2 * p] == request);
     CHECK(request_is_whole, data[2 * p + 1] == request);
     atomic { lock == NOBODY; lock = TARGET };
     atomic {
       state[2 * p] = FREE; state[2 * p + 1] = FREE; record[p] = 0;
       lock = NOBODY; p = 0; request = 0
     }
  od
}

#define IS_WHOLE(p) \
  ((record[p] || FAULT == KEEP_ALL_THAT_IS_READY) && \
   (BOTH(p, READY) || (BOTH(p, READING) && FAULT != FREE_WHAT_IS_BEING_READ)))
#define IS_KEPT(p) (FAULT != KEEP_NOTHING && (IS_WHOLE(p) || \
  (FAULT == KEEP_ALL_THAT_HAS_A_RECORD && record[p]) || \
  (FAULT == LEAVE_WHAT_IS_BEING_WRITTEN && BOTH(p, WRITING))))

inline repair(q) {
  if
  :: IS_KEPT(q)
  :: else -> state[2 * q] = FREE; state[2 * q + 1] = FREE; record[q] = 0
  fi
}

active proctype NewSource() {
  byte request, p;
  /* The old source dies, or only stalls, at any point. */
  dead = FAULT != OLD_SOURCE_NOT_FENCED_OFF;
  /* The repair takes the place of a dead holder, and waits for a live one. */
  atomic {
    lock != TARGET || FAULT == REPAIR_WITHOUT_THE_LOCK;
    lock = SOURCE
  };
  repair(0);
  repair(1);
  atomic {
    CHECK(whole_requests_are_kept, KEPT(1) && KEPT(2));
    lock = NOBODY
  };
  send_from(3);
  timeout;
  CHECK(nothing_leaks, BOTH(0, FREE) && BOTH(1, FREE))
}
