/* The weights' pipeline of ffi/cuda/gemm: a ring of SLOTS slots, one producer with up to IN_FLIGHT
 * loads that complete in any order, and GROUPS warpgroups that take a tile's slots in turn.
 *
 * A wait sees only the parity of an mbarrier's phase. It checks that a warpgroup reads the load
 * that it waited for, and that nobody waits for ever, over tiles of every length.
 *
 * Planted faults: more in flight than `MaxInFlight` allows, NO_BARRIER between tiles, and
 * RELEASES_BEFORE_READING. */
#define LOADS (3 * SLOTS)
#define SLOT(load) ((load) % SLOTS)
#define PARITY(load) ((load) / SLOTS % 2)
#define IS_FULL(load) (filled[SLOT(load)] != PARITY(load))

bit filled[SLOTS], freed[SLOTS]; /* The parity of the phase that each mbarrier is in. */
byte data[SLOTS], flying[SLOTS]; /* A load's number plus 1. */
bool ends_tile[LOADS];
byte arrivals;

proctype Producer() {
  byte load;
  do
  :: atomic {
       load < LOADS && (load < IN_FLIGHT || IS_FULL(load - IN_FLIGHT)) &&
       freed[SLOT(load)] == PARITY(load) ->
       flying[SLOT(load)] = load + 1;
       load++
     }
  :: load == LOADS -> break
  od
}

proctype Tma(byte slot) {
end:
  do
  :: atomic { flying[slot] -> data[slot] = flying[slot]; flying[slot] = 0; filled[slot] = !filled[slot] }
  od
}

proctype Warpgroup(byte group) {
  byte load, turn, tiles;
  for (load : 0 .. LOADS - 1) {
    if
    :: turn == group ->
#ifdef RELEASES_BEFORE_READING
      atomic { IS_FULL(load) -> freed[SLOT(load)] = !freed[SLOT(load)] }
      assert(data[SLOT(load)] == load + 1)
#else
      IS_FULL(load);
      atomic { assert(data[SLOT(load)] == load + 1); freed[SLOT(load)] = !freed[SLOT(load)] }
#endif
    :: else
    fi;
    turn = (ends_tile[load] -> 0 : (turn + 1) % GROUPS);
#ifndef NO_BARRIER
    if
    :: ends_tile[load] -> atomic { tiles++; arrivals++ }; arrivals >= tiles * GROUPS
    :: else
    fi
#endif
  }
}

init {
  byte i, first, second;
  atomic {
    select(first : 0 .. LOADS - 1);
    select(second : first .. LOADS - 1);
    ends_tile[first] = true;
    ends_tile[second] = true;
    run Producer();
    for (i : 0 .. SLOTS - 1) { run Tma(i) }
    for (i : 0 .. GROUPS - 1) { run Warpgroup(i) }
  }
}
