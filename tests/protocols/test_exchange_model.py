import pytest
from spin import first_error

ONE_SHOT, TWO_SHOT, FLAG, SCATTER = 1, 2, 4, 8
BULK_ONE_SHOT, BULK_TWO_SHOT = 16, 32
PAIR = {"RANKS": 2, "WORDS": 2, "LAUNCHES": 4, "PROTOCOLS": ONE_SHOT | TWO_SHOT | FLAG}
TRIO = PAIR | {"RANKS": 3, "WORDS": 1, "LAUNCHES": 3}
IMPATIENT = PAIR | {"LAUNCHES": 3, "TIMEOUTS": 1}
SCATTERED = IMPATIENT | {"PROTOCOLS": ONE_SHOT | SCATTER}
ON_CPU = IMPATIENT | {"PROTOCOLS": ONE_SHOT | BULK_ONE_SHOT | BULK_TWO_SHOT}
CPU_TRIO = TRIO | {"WORDS": 2, "PROTOCOLS": BULK_TWO_SHOT}
WRONG, DEADLOCK = "assertion violated", "invalid end state"

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    "size",
    [
        PAIR,
        TRIO,
        IMPATIENT,
        ON_CPU,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (SCATTERED, CPU_TRIO)),
    ],
    ids=["pair", "trio", "timeouts", "on CPU", "scatter", "trio on CPU"],
)
def test_every_mix_of_protocols_is_safe(size, tmp_path):
    assert first_error("exchange.pml", tmp_path, **size) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "protocol"),
    [
        ({"BANKS": 1}, ONE_SHOT),
        ({"BANKS": 1}, TWO_SHOT),
        ({"BANKS": 1}, FLAG),
        ({"NO_CLEARING": 1, "LAUNCHES": 5}, SCATTER),
        ({"NO_HANDSHAKE": 1}, FLAG),
        ({"NO_CLEARING": 1, "LAUNCHES": 5}, TWO_SHOT),
        ({"FIRST_WORD_ONLY": 1}, ONE_SHOT),
        ({"RELAXED_SIGNAL": 1}, FLAG),
        ({"BANKS": 1}, BULK_ONE_SHOT),
        ({"RELAXED_SIGNAL": 1}, BULK_TWO_SHOT),
        ({"NO_CLEARING": 1, "LAUNCHES": 5}, BULK_TWO_SHOT),
        ({"SENDS_AFTER_FAILURE": 1, "TIMEOUTS": 1, "RANKS": 3, "WORDS": 1}, TWO_SHOT),
    ],
    ids=str,
)
def test_a_planted_fault_is_caught(fault, protocol, tmp_path):
    error = first_error("exchange.pml", tmp_path, **PAIR | {"PROTOCOLS": protocol} | fault)
    assert error.startswith((WRONG, DEADLOCK))


def test_the_inboxes_of_a_merge_are_reused_safely(tmp_path):
    assert first_error("inboxes.pml", tmp_path, RANKS=3, PIECES=5) is None


@pytest.mark.parametrize("fault", ["HALVES", "RELAXED_SIGNAL", "NO_CLEARING"])
def test_a_planted_fault_in_the_inboxes_is_caught(fault, tmp_path):
    error = first_error("inboxes.pml", tmp_path, RANKS=2, PIECES=5, **{fault: 1})
    assert error.startswith((WRONG, DEADLOCK))
