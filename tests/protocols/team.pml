/* The rounds of one team in one launch of ffi/core/logits/team.h.
 *
 * RANKS members run ROUNDS rounds, each of any length up to LONGEST vectors. It checks that none
 * receives a vector that was meant for another round or place, that none waits for ever, and that
 * the inboxes end empty. With TIMEOUTS, any wait may give up at any moment.
 *
 * Planted faults: HALVES=1, NO_FENCE, NO_CLEARING, and ONE_WAY, where in some rounds member 0 only
 * sends and the others only listen. */
#ifndef HALVES
#define HALVES 2
#endif

#define HALF (RANKS * LONGEST)
#define BUFFER_WORDS (HALVES * HALF)
#define SLOT(to, from) ((to) * BUFFER_WORDS + start + (from) * length[round] + at)
#define DATA(from) (1 + (round * RANKS + (from)) * LONGEST + at)
#define SENDS(member) ((member) == 0 || !one_way[round])

#include "weak_memory.pml"

byte length[ROUNDS];
bool one_way[ROUNDS];
byte finished;
bool any_failed;

proctype Member(byte me) {
  byte round, start, half, at, step, i;
  bool failed, wrong;
  for (round : 0 .. ROUNDS - 1) {
    atomic {
      if
      :: start + RANKS * length[round] > (half + 1) * HALF ->
#ifndef NO_FENCE
        drain(0, ALL_WORDS);
#endif
        half = (half + 1) % HALVES;
        start = half * HALF
      :: else
      fi
    }
    atomic {
      if
      :: SENDS(me) ->
        FOR_EACH_PEER { for (at : 0 .. length[round] - 1) { store(SLOT(PEER, me), DATA(me)) } }
      :: else
      fi
    }
    atomic {
      FOR_EACH_PEER {
        for (at : 0 .. SENDS(PEER) * length[round] - 1) {
          await(SLOT(me, PEER), memory[SLOT(me, PEER)] != SENTINEL);
          assert(failed || memory[SLOT(me, PEER)] == DATA(PEER));
          clear(SLOT(me, PEER))
        }
      }
      start = start + RANKS * length[round]
    }
  }
  atomic {
    drain(0, ALL_WORDS);
    any_failed = any_failed || failed;
    finished++;
    for (i : 0 .. ALL_WORDS - 1) { assert(finished < RANKS || any_failed || memory[i] == SENTINEL) }
  }
}

init {
  byte i, n;
  atomic {
    for (i : 0 .. ROUNDS - 1) {
      select (n : 1 .. LONGEST);
      length[i] = n;
#ifdef ONE_WAY
      if
      :: one_way[i] = true
      :: true
      fi
#endif
    }
    for (i : 0 .. RANKS - 1) { run Member(i) }
  }
}
