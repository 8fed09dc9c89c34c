/* Buffer reuse in ffi/core/exchange.h, under each protocol that uses a slot once a launch.
 *
 * Ranks run LAUNCHES launches. Each is any of the protocols in the mask PROTOCOLS, on one vector of
 * WORDS words. It checks that no rank accepts a word that was meant for another launch or slot,
 * and that none waits for ever. With TIMEOUTS, any wait may give up at any moment.
 *
 * Only a release waits for a rank's stores, and the end of a launch for its local ones.
 *
 * Planted faults: BANKS=1, NO_HANDSHAKE, NO_CLEARING, FIRST_WORD_ONLY, RELAXED_SIGNAL,
 * SENDS_AFTER_FAILURE. */
#ifndef BANKS
#define BANKS 2
#endif

#define ONE_SHOT 1
#define TWO_SHOT 2
#define FLAG 4
#define SCATTER 8 /* It needs WORDS=2. */
/* The CPU's sum of a large message, in ffi/cpu/all_reduce/bulk_sum.h. Two-shot needs WORDS=2. */
#define BULK_ONE_SHOT 16
#define BULK_TWO_SHOT 32

#if PROTOCOLS & (BULK_ONE_SHOT | BULK_TWO_SHOT)
#define BULK_WORDS (RANKS * WORDS)
#else
#define BULK_WORDS 1
#endif

/* A bank of a rank's buffer: a handshake and a slot for each rank, and the bulk region. */
#define BANK_WORDS (RANKS + RANKS * WORDS + BULK_WORDS)
#define BUFFER_WORDS (BANKS * BANK_WORDS)
#define BANK(rank) ((rank) * BUFFER_WORDS + epoch % BANKS * BANK_WORDS)
#define HANDSHAKE(rank, from) (BANK(rank) + (from))
/* Ops lay slots out as they like, so a slot has another writer each time that it is used. */
#define SLOT(rank, from) (BANK(rank) + RANKS + ((from) + epoch / 2) % RANKS * WORDS)
#define BULK(rank) (BANK(rank) + BANK_WORDS - BULK_WORDS)
#define ROOM(rank, from) (BULK(rank) + ((from) + epoch / 2) % RANKS * WORDS)

#define DATA(from) (1 + epoch * RANKS + (from))

#include "weak_memory.pml"

byte protocol[LAUNCHES];
byte root[LAUNCHES]; /* Who adds up in two-shot, and who writes under a flag. */

inline send_handshake() {
  atomic { FOR_EACH_PEER { store(HANDSHAKE(PEER, me), epoch + 1) } }
}

inline send(to) {
  atomic {
    for (i : 0 .. WORDS - 1) { store(SLOT(to, me) + i, DATA(me)) }
    i = 0
  }
}

inline receive(from) {
  atomic {
    for (i : 0 .. WORDS - 1) {
#ifdef FIRST_WORD_ONLY
      await(SLOT(me, from) + i, i > 0 || memory[SLOT(me, from)] != SENTINEL);
#else
      await(SLOT(me, from) + i, memory[SLOT(me, from) + i] != SENTINEL);
#endif
      wrong = wrong || memory[SLOT(me, from) + i] != DATA(from)
    }
    for (i : 0 .. WORDS - 1) { clear(SLOT(me, from) + i) }
    i = 0
  }
}

inline one_shot() {
  FOR_EACH_PEER { send(PEER) }
  FOR_EACH_PEER { receive(PEER) }
}

inline two_shot(owner) {
  if
  :: me == owner ->
    FOR_EACH_PEER { receive(PEER) }
    FOR_EACH_PEER { send(PEER) }
  :: else -> send(owner); receive(owner)
  fi
}

/* One way: the writer hears nothing back but the handshakes. */
inline flag(writer) {
  if
  :: me == writer ->
    FOR_EACH_PEER {
      atomic {
        store(BULK(PEER), DATA(me));
        signal(SLOT(PEER, me))
      }
    }
  :: else ->
    atomic { await(SLOT(me, writer), memory[SLOT(me, writer)] != SENTINEL); clear(SLOT(me, writer)) }
    atomic { read(BULK(me), DATA(writer)) }
  fi
}

/* One word stands for the partial sums of a shard, and the other for its normalised rows. */
inline scatter(word) {
  atomic { FOR_EACH_PEER { store(SLOT(PEER, me) + word, DATA(me)) } }
  FOR_EACH_PEER {
    atomic {
      await(SLOT(me, PEER) + word, memory[SLOT(me, PEER) + word] != SENTINEL);
      wrong = wrong || memory[SLOT(me, PEER) + word] != DATA(PEER);
      clear(SLOT(me, PEER) + word)
    }
  }
}

/* Every rank copies to a room of its own at each peer, and then raises that room's flag. Shot 0
 * has the partial sums, and shot 1 the sums. */
inline bulk_shot(shot) {
  FOR_EACH_PEER {
    atomic { store(ROOM(PEER, me) + shot, DATA(me)) }
    atomic { signal(SLOT(PEER, me) + shot) }
  }
  FOR_EACH_PEER {
    atomic {
      await(SLOT(me, PEER) + shot, memory[SLOT(me, PEER) + shot] != SENTINEL);
      clear(SLOT(me, PEER) + shot)
    }
  }
  FOR_EACH_PEER { atomic { read(ROOM(me, PEER) + shot, DATA(PEER)) } }
}

proctype Rank(byte me) {
  byte epoch, step, i;
  bool failed, wrong;
  for (epoch : 0 .. LAUNCHES - 1) {
    if
    :: protocol[epoch] == ONE_SHOT -> send_handshake(); one_shot()
    :: protocol[epoch] == TWO_SHOT -> send_handshake(); two_shot(root[epoch])
    :: protocol[epoch] == FLAG -> send_handshake(); flag(root[epoch])
    :: protocol[epoch] == SCATTER -> send_handshake(); scatter(0); scatter(1)
    :: protocol[epoch] == BULK_ONE_SHOT -> send_handshake(); bulk_shot(0)
    :: protocol[epoch] == BULK_TWO_SHOT -> send_handshake(); bulk_shot(0); bulk_shot(1)
    fi;
#ifndef NO_HANDSHAKE
    FOR_EACH_PEER {
      atomic { await(HANDSHAKE(me, PEER), memory[HANDSHAKE(me, PEER)] == epoch + 1) }
    }
#endif
    atomic {
      assert(failed || !wrong);
      drain(me * BUFFER_WORDS, BUFFER_WORDS)
    }
  }
}

init {
  byte i;
  atomic {
    for (i : 0 .. LAUNCHES - 1) {
      if
      :: PROTOCOLS & ONE_SHOT -> protocol[i] = ONE_SHOT
      :: PROTOCOLS & TWO_SHOT -> protocol[i] = TWO_SHOT
      :: PROTOCOLS & FLAG -> protocol[i] = FLAG
      :: PROTOCOLS & SCATTER -> protocol[i] = SCATTER
      :: PROTOCOLS & BULK_ONE_SHOT -> protocol[i] = BULK_ONE_SHOT
      :: PROTOCOLS & BULK_TWO_SHOT -> protocol[i] = BULK_TWO_SHOT
      fi;
      /* The first root is rank 0, by symmetry. */
      if
      :: true
      :: i > 0 && protocol[i] & (TWO_SHOT | FLAG) -> root[i] = 1
      :: i > 0 && protocol[i] & (TWO_SHOT | FLAG) && RANKS > 2 -> root[i] = 2
      fi
    }
    for (i : 0 .. RANKS - 1) { run Rank(i) }
  }
}
