/* The blocks of the matmul chain in ffi/cuda/chain, on 2 ranks with 2 blocks each.
 *
 * A launch has two stages and two rows. The first stage is row-parallel, and its one tile is split
 * along K over the blocks. The second stage reads the first one's result once the counter says so.
 * A block starts whenever an SM is free, and one rank may be a launch ahead of the other.
 *
 * It checks that no block waits for ever, that a launch leaves its bank clear, and that a result is
 * right, or NaN after a failure. With TIMEOUTS, any wait may give up at any moment.
 *
 * A stage's result stays in its writer's store buffer until a release. Lamport words land at once,
 * since exchange.pml has their delays. A block's input loader runs between the stages of its
 * consumers, and fails by itself. */
#define RELAXED_COUNTER 1
#define COUNTER_NOT_RESET 2
#define FIRST_READER_RESETS 3
#define WAITS_FOR_ONE_WRITER 4
#define SLICE_WAITS_BEFORE_SENDING 5
#define SLICES_NOT_CLEARED 6
#define LOADER_READS_EPOCH_LATE 7
#define GRID_EXCEEDS_SMS 8
#define STALE_INPUT_IGNORED 9

#define SMS (FAULT == GRID_EXCEEDS_SMS -> 1 : 2)
#define SENTINEL 0
#define NAN 255
#define WRONG 254
#define RIGHT (launch + 1)

#define BANK_WORDS 11
#define BANK(rank, epoch) (((rank) * 2 + (epoch) % 2) * BANK_WORDS)
#define SLICE(row, slice) (BANK(me, epoch) + (row) * 2 + (slice))
#define PARTIAL(rank, row, from) (BANK(rank, epoch) + 4 + (row) * 2 + (from))
#define TOTAL(rank, row) (BANK(rank, epoch) + 8 + (row))
#define COUNTER(epoch) memory[BANK(me, epoch) + 10]
#define HANDSHAKE(rank) handshake[(rank) * 2 + epoch % 2]
#define OTHER (1 - block)

byte memory[4 * BANK_WORDS], handshake[4];
byte result[4]; /* By rank and row. */
byte clock[2];  /* Twice the epoch, plus the blocks that have moved it on. */
byte free_sms[2], ended[2];
bool rank_failed[2];

inline await(condition, flag) {
  if
  :: flag || (condition)
#ifdef TIMEOUTS
  :: !flag -> flag = true; rank_failed[me] = true
#endif
  fi
}

inline send(at) {
  if
  :: !failed -> memory[at] = value
  :: else
  fi
}

/* Adds a slot to `value`. */
inline receive(at, clears) {
  await(memory[at] != SENTINEL, failed);
  value = (failed || value == NAN || memory[at] == NAN -> NAN : (memory[at] == RIGHT -> value : WRONG));
  memory[at] = (!failed && (clears) -> SENTINEL : memory[at])
}

/* Each block finishes the row of its own index. */
inline split_k() {
#if FAULT != SLICE_WAITS_BEFORE_SENDING
  atomic { send(SLICE(OTHER, block)) }
#endif
  atomic { receive(SLICE(block, OTHER), FAULT != SLICES_NOT_CLEARED) }
#if FAULT == SLICE_WAITS_BEFORE_SENDING
  atomic { send(SLICE(OTHER, block)) }
#endif
}

/* A block sends one row and takes the other. In two-shot, rank r adds up row r. */
inline all_reduce() {
#if TWO_SHOT
  atomic { send(PARTIAL(block, block, me)); value = RIGHT }
#else
  atomic { send(PARTIAL(0, block, me)) }
  atomic { send(PARTIAL(1, block, me)); value = RIGHT }
#endif
  if
  :: atomic { !TWO_SHOT || OTHER == me -> receive(PARTIAL(me, OTHER, 0), true) }
     atomic { receive(PARTIAL(me, OTHER, 1), true) }
#if TWO_SHOT
     atomic { send(TOTAL(1 - me, OTHER)) }
  :: atomic { OTHER != me -> receive(TOTAL(me, OTHER), true) }
#endif
  fi
}

/* `value` is in the store buffer until it is put in `result`. */
inline add_writer() {
  atomic {
    result[me * 2 + OTHER] = (FAULT == RELAXED_COUNTER -> result[me * 2 + OTHER] : value);
    COUNTER(epoch) = COUNTER(epoch) + !failed
  }
#if FAULT == RELAXED_COUNTER
  result[me * 2 + OTHER] = value
#endif
}

inline load_input() {
#if FAULT == LOADER_READS_EPOCH_LATE
  epoch = clock[me] / 2;
#endif
  atomic { await(COUNTER(epoch) >= 2 - (FAULT == WAITS_FOR_ONE_WRITER), stale) }
  atomic {
    /* A failed thread of another block may have stored NaN, which reaches every result. */
    value = (result[me * 2] == RIGHT && result[me * 2 + 1] == RIGHT -> RIGHT : WRONG);
    value = (result[me * 2] == NAN || result[me * 2 + 1] == NAN || failed -> NAN : value);
    value = (stale && FAULT != STALE_INPUT_IGNORED -> NAN : value);
    assert(value == RIGHT || value == NAN && (rank_failed[0] || rank_failed[1]));
    COUNTER(epoch) = COUNTER(epoch) + !stale;
    is_last = !stale && COUNTER(epoch) == (FAULT == FIRST_READER_RESETS -> 3 : 4)
  }
  atomic {
    COUNTER(epoch) = (is_last && FAULT != COUNTER_NOT_RESET -> SENTINEL : COUNTER(epoch));
    is_last = false
  }
}

proctype Block(byte me, block) {
  byte launch, epoch, value, i;
  bool failed, stale, is_last;
  do
  :: atomic {
       launch < LAUNCHES && free_sms[me] && ended[me] >= 2 * launch ->
       free_sms[me]--;
       epoch = clock[me] / 2;
       failed = rank_failed[me];
       stale = failed;
       HANDSHAKE(1 - me) = (block == 0 && !failed -> epoch + 1 : HANDSHAKE(1 - me))
     }
     atomic {
       await(HANDSHAKE(me) == epoch + 1, failed);
       clock[me] = clock[me] + !failed;
       value = RIGHT
     }
     split_k();
     all_reduce();
     add_writer();
     load_input();
     atomic {
       free_sms[me]++;
       ended[me]++;
       if
       :: ended[me] % 2 == 0 && !rank_failed[me] ->
         for (i : 0 .. BANK_WORDS - 1) { assert(memory[BANK(me, launch) + i] == SENTINEL) }
       :: else
       fi;
       launch++;
       epoch = 0; value = 0; i = 0; failed = false; stale = false
     }
  :: launch == LAUNCHES -> break
  od
}

init {
  atomic {
    free_sms[0] = SMS;
    free_sms[1] = SMS;
    run Block(0, 0); run Block(0, 1); run Block(1, 0); run Block(1, 1)
  }
}
