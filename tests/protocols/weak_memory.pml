/* A memory weaker than a GPU's, of BUFFER_WORDS words on each of RANKS ranks (2 or 3).
 *
 * Each word that is stored flies by itself and lands at any later time, or in a `drain`. A process
 * that uses this has the variables me, step, i, failed and wrong. */
#define ALL_WORDS (RANKS * BUFFER_WORDS)
#define SENTINEL 0
#define PEER ((me + step) % RANKS)
#define FOR_EACH_PEER for (step : 1 .. RANKS - 1)

byte memory[ALL_WORDS];
byte flying[RANKS * ALL_WORDS]; /* By writer and address: 0, or the value plus 1. */

#define FLYING(writer, at) flying[(writer) % RANKS * ALL_WORDS + (at)]
#define LAND(writer, at) memory[at] = FLYING(writer, at) - 1; FLYING(writer, at) = 0
/* When a store lands matters only to those who touch its address, so it is decided then. */
#define LANDINGS(at)                       \
  :: FLYING(0, at) -> LAND(0, at)          \
  :: FLYING(1, at) -> LAND(1, at)          \
  :: RANKS > 2 && FLYING(2, at) -> LAND(2, at)

inline land_own(at) {
  do
  LANDINGS(at)
  :: !FLYING(me, at) -> break
  od
}

inline store(at, value) {
#ifdef SENDS_AFTER_FAILURE
  land_own(at);
  FLYING(me, at) = (value) + 1
#else
  if
  :: !failed -> land_own(at); FLYING(me, at) = (value) + 1
  :: else
  fi
#endif
}

inline drain(first, count) {
  for (i : (first) .. (first) + (count) - 1) {
    if
    :: FLYING(me, i) -> land_own(i)
    :: else
    fi
  }
  i = 0
}

inline await(at, condition) {
  do
  LANDINGS(at)
  :: failed || (condition) -> break
#ifdef TIMEOUTS
  :: failed = true; break
#endif
  od
}

inline read(at, wanted) {
  await(at, true);
  wrong = wrong || memory[at] != (wanted)
}

inline clear(at) {
#ifndef NO_CLEARING
  store(at, SENTINEL)
#else
  skip
#endif
}

/* A release store, unless that fault is planted. */
inline signal(at) {
#ifndef RELAXED_SIGNAL
  drain(0, ALL_WORDS);
#endif
  store(at, 1)
}
