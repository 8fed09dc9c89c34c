/* The lock on a lane's directory (ffi/core/kv/lock.h), among two source replicas and the target.
 *
 * Each takes it twice, and adds one to a count under it. A store waits in its thread's buffer, and
 * only a fence or a release waits for that. -DFAULT=n plants one of the faults below. */

#define NO_FENCE 1
#define NO_RELEASE 2
#define NO_RESTART 3
#define NOBODY_BACKS_OFF 4

#define PARTIES 3
#define TURNS 2

bit flag[PARTIES];
byte count;
byte flag_on_its_way[PARTIES], count_on_its_way[PARTIES]; /* One more than the value, or 0. */
byte holders, truth;
hidden byte lock_is_exclusive, last_hold_is_seen;

#define CHECK(name, condition) d_step { name = (condition); assert(name) }
#define LANDINGS(i) \
  :: d_step { flag_on_its_way[i]; flag[i] = flag_on_its_way[i] - 1; flag_on_its_way[i] = 0 } \
  :: d_step { count_on_its_way[i]; count = count_on_its_way[i] - 1; count_on_its_way[i] = 0 }

active proctype Network() {
end:
  do
  LANDINGS(0) LANDINGS(1) LANDINGS(2)
  od
}

inline raise() {
  atomic { !flag_on_its_way[me]; flag_on_its_way[me] = 2 };
  FAULT == NO_FENCE || (!flag_on_its_way[me] && !count_on_its_way[me])
}

inline lower() {
  atomic {
    !flag_on_its_way[me] && (!count_on_its_way[me] || FAULT == NO_RELEASE);
    flag_on_its_way[me] = 1
  }
}

active [PARTIES] proctype Party() {
  byte me = _pid - 1, turn, other;
  for (turn : 1 .. TURNS) {
    raise();
    other = 0;
    do
    :: other == PARTIES -> break
    :: else ->
       if
       :: other == me || !flag[other] -> other++
       :: else ->
          if
          :: other < me && FAULT != NOBODY_BACKS_OFF ->
             lower();
             !flag[other];
             raise();
             other = (FAULT == NO_RESTART -> other + 1 : 0)
          :: else -> !flag[other]; other++
          fi
       fi
    od;
    atomic { holders++; CHECK(lock_is_exclusive, holders == 1) };
    CHECK(last_hold_is_seen, count == truth);
    d_step { truth++; count_on_its_way[me] = truth + 1; holders-- };
    lower()
  }
}
