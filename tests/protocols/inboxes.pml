/* Buffer reuse inside one launch of ffi/core/all_gather/gather.h, where each piece goes through one
 * half of an inbox, and a peer's signal for a piece also frees the half before.
 *
 * Planted faults: HALVES=1, RELAXED_SIGNAL, NO_CLEARING. */
#ifndef HALVES
#define HALVES 2
#endif

#define BUFFER_WORDS (HALVES * RANKS * 2)
#define INBOX(rank, from) ((rank) * BUFFER_WORDS + (piece % HALVES * RANKS + (from)) * 2)
#define FLAG(rank, from) (INBOX(rank, from) + 1)

#include "weak_memory.pml"

active [RANKS] proctype Rank() {
  byte me = _pid, piece, step, i;
  bool failed, wrong;
  for (piece : 0 .. PIECES - 1) {
    FOR_EACH_PEER { atomic { store(INBOX(PEER, me), piece + 1) } }
    FOR_EACH_PEER { atomic { signal(FLAG(PEER, me)) } }
    FOR_EACH_PEER {
      atomic { await(FLAG(me, PEER), memory[FLAG(me, PEER)] != SENTINEL); clear(FLAG(me, PEER)) }
    }
    FOR_EACH_PEER { atomic { read(INBOX(me, PEER), piece + 1) } }
    assert(!wrong)
  }
}
