/* The life of a KV link's slots (ffi/core/kv), with two ranks a side, two slots and three requests.
 *
 * A store waits in its rank's buffer and reaches memory at any later time, in any order with the
 * rank's stores to other words. Only a release or a fence waits for the buffer: the end of a kernel
 * does not. -DEVICTS=1 is get mode, and -DFAULT=n plants one of the faults below. */

#define LOCK_WITHOUT_FENCE 1
#define UNLOCK_WITHOUT_RELEASE 2
#define WORK_WITHOUT_RELEASE 3
#define DONE_WITHOUT_RELEASE 4
#define PUBLISH_BEFORE_ALL_WROTE 5
#define FREE_BEFORE_ALL_READ 6
#define EVICT_WHILE_READ 7
#define EVICT_IN_SILENCE 8
#define EVICT_THE_YOUNGEST 9
#define COUNT_SENDS_AFTER_UNLOCK 10

#define REQUESTS 3 /* Request r is send number r, and every word of it is r. */
#define NO_SLOT 2
#define SOURCE 0 /* A side, and its first rank. Its other rank is 2 more. */
#define TARGET 1

#define FREE 0
#define WRITING 1
#define READY 2
#define READING 3

/* The words of shared memory. */
#define WANTS_LOCK(side) (side)
#define REQUEST_IN(slot) (2 + (slot))
#define STATE_OF(slot) (4 + (slot))
#define EVICTED(i) (6 + (i))
#define EVICTIONS 8
#define SENDS 9
#define WORK(side) (10 + (side))
#define GO(side) (12 + (side))
#define DONE(side) (14 + (side))
#define DATA(slot, half) (16 + 2 * (slot) + (half))
#define WORDS 20

byte memory[WORDS];
byte buffer[4 * WORDS]; /* By rank: one more than the value on its way, or 0. */
byte buffered[4];

#define PENDING(rank, word) buffer[(rank) * WORDS + (word)]
#define LOAD(word) (PENDING(me, word) -> PENDING(me, word) - 1 : memory[word])

#define COMMIT(rank, word) \
  memory[word] = PENDING(rank, word) - 1; PENDING(rank, word) = 0; buffered[rank]--

#define store(word, value) d_step { \
  if :: PENDING(me, word) -> COMMIT(me, word) :: else fi; \
  PENDING(me, word) = (value) + 1; buffered[me]++ }

#define release(word, value, fault) \
  atomic { buffered[me] == 0 || FAULT == fault; store(word, value) }

#define DRAIN(rank, word) :: d_step { PENDING(rank, word); COMMIT(rank, word) }
#define DRAIN4(rank, i) DRAIN(rank, i) DRAIN(rank, i + 1) DRAIN(rank, i + 2) DRAIN(rank, i + 3)
#define DRAIN_ALL(rank) \
  DRAIN4(rank, 0) DRAIN4(rank, 4) DRAIN4(rank, 8) DRAIN4(rank, 12) DRAIN4(rank, 16)

active proctype Network() {
end:
  do
  DRAIN_ALL(0) DRAIN_ALL(1) DRAIN(2, DONE(SOURCE)) DRAIN4(2, 16) DRAIN(3, DONE(TARGET))
  od
}

/* The truth, which only assertions read. */
mtype = { unsent, waiting, taken, evicted, released };
mtype fate[REQUESTS + 1] = unsent;
byte holders, reading;
bool finished[2];

#define CHECK(name, condition) d_step { name = (condition); assert(name) }
hidden byte lock_is_exclusive, request_is_whole, answer_is_true, oldest_goes_first, nothing_leaks;

#define HOLDS(slot, state) (LOAD(REQUEST_IN(slot)) == request && LOAD(STATE_OF(slot)) == state)
#define FIND(state) (HOLDS(0, state) -> 0 : (HOLDS(1, state) -> 1 : NO_SLOT))

inline lock() {
  do
  :: store(WANTS_LOCK(me), 1);
     buffered[me] == 0 || FAULT == LOCK_WITHOUT_FENCE;
     if
     :: !LOAD(WANTS_LOCK(1 - me)) -> break
     :: else ->
        if :: me == TARGET -> release(WANTS_LOCK(me), 0, -1) :: else fi;
        !LOAD(WANTS_LOCK(1 - me));
        if :: me == SOURCE -> break :: else fi
     fi
  od;
  atomic { holders++; CHECK(lock_is_exclusive, holders == 1) }
}

inline unlock() {
  atomic { holders--; release(WANTS_LOCK(me), 0, UNLOCK_WITHOUT_RELEASE) }
}

/* Each target rank reads what the opposite source rank wrote. */
inline copy(side, half) {
  if
  :: side == SOURCE -> store(DATA(slot, half), calls)
  :: else -> CHECK(request_is_whole, LOAD(DATA(slot, 1 - half)) == reading)
  fi
}

/* From the end of the first kernel to the lock in the last. */
inline copy_on_all_ranks(fault) {
  store(WORK(me), slot);
  release(GO(me), calls, WORK_WITHOUT_RELEASE);
  copy(me, 0);
  LOAD(DONE(me)) == calls || FAULT == fault
}

inline drop() {
  lock();
  d_step {
    slot = FIND(READY);
    if :: slot != NO_SLOT -> store(STATE_OF(slot), FREE); fate[request] = released :: else fi
  };
  unlock()
}

active [2] proctype OtherRank() {
  byte me = _pid + 1, calls, slot;
end:
  do
  :: atomic { LOAD(GO(me - 2)) != calls; calls = LOAD(GO(me - 2)) };
     slot = LOAD(WORK(me - 2));
     atomic { copy(me - 2, 1); slot = 0 };
     release(DONE(me - 2), calls, DONE_WITHOUT_RELEASE)
  od
}

#define MAY_GO(slot) \
  (LOAD(STATE_OF(slot)) == READY || (FAULT == EVICT_WHILE_READ && LOAD(STATE_OF(slot)) == READING))
#define FIRST_IS_OLDER ((LOAD(REQUEST_IN(0)) < LOAD(REQUEST_IN(1))) != (FAULT == EVICT_THE_YOUNGEST))

inline evict() {
  slot = (MAY_GO(0) && (!MAY_GO(1) || FIRST_IS_OLDER) -> 0 : 1);
  victim = LOAD(REQUEST_IN(slot));
  CHECK(oldest_goes_first, fate[victim - 1] != waiting);
  fate[victim] = evicted;
  if :: FAULT != EVICT_IN_SILENCE -> store(EVICTED(LOAD(EVICTIONS) % 2), victim) :: else fi;
  victim = LOAD(EVICTIONS) + 1;
  store(EVICTIONS, victim);
  victim = 0
}

active proctype Sender() {
  byte me = SOURCE, calls, request, slot, victim;
  for (calls : 1 .. REQUESTS) {
    lock();
    d_step {
      request = calls;
      slot = (LOAD(STATE_OF(0)) == FREE -> 0 : (LOAD(STATE_OF(1)) == FREE -> 1 : NO_SLOT));
      if :: slot == NO_SLOT && EVICTS && (MAY_GO(0) || MAY_GO(1)) -> evict() :: else fi;
      if
      :: slot != NO_SLOT -> store(REQUEST_IN(slot), request); store(STATE_OF(slot), WRITING)
      :: else
      fi
    };
    unlock();
    if
    :: slot != NO_SLOT ->
       copy_on_all_ranks(PUBLISH_BEFORE_ALL_WROTE);
       lock();
       d_step { store(STATE_OF(slot), READY); store(SENDS, calls); fate[request] = waiting };
       unlock();
       if :: request == 1 -> drop() :: true fi
    :: else
    fi
  };
  finished[me] = true
}

/* Makes three calls for any requests: receives that wait or do not, and releases. */
active proctype Receiver() {
  byte me = TARGET, calls, request, slot, sends;
  for (calls : 1 .. REQUESTS) {
    select (request : 1 .. REQUESTS);
    if
    :: drop()
    :: true ->
look:  lock();
       d_step {
         sends = LOAD(SENDS);
         slot = FIND(READY);
         CHECK(answer_is_true, (slot != NO_SLOT) == (fate[request] == waiting) &&
               (LOAD(EVICTED(0)) == request || LOAD(EVICTED(1)) == request) ==
                   (fate[request] == evicted));
         if
         :: slot != NO_SLOT ->
            store(STATE_OF(slot), READING); fate[request] = taken; reading = request
         :: else
         fi
       };
       unlock();
       if :: FAULT == COUNT_SENDS_AFTER_UNLOCK -> sends = LOAD(SENDS) :: else fi;
       if
       :: slot != NO_SLOT ->
          sends = 0;
          copy_on_all_ranks(FREE_BEFORE_ALL_READ);
          lock();
          if :: HOLDS(slot, READING) -> store(STATE_OF(slot), FREE) :: else fi;
          unlock()
       :: slot == NO_SLOT
       :: slot == NO_SLOT ->
          /* It times out only if the request never comes, so a lost wake-up is a deadlock. */
          if
          :: LOAD(SENDS) != sends -> goto look
          :: finished[SOURCE] && fate[request] != waiting
          fi
       fi
    fi;
    d_step { request = 0; slot = 0; sends = 0 }
  };
  finished[SOURCE] && buffered[SOURCE] == 0;
  CHECK(nothing_leaks, (LOAD(STATE_OF(0)) != FREE) + (LOAD(STATE_OF(1)) != FREE) ==
        (fate[1] == waiting) + (fate[2] == waiting) + (fate[3] == waiting))
}
