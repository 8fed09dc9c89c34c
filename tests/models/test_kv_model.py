"""Every state of the models of a KV link's slots and lock, as they are and with a fault planted."""

import re

import pytest
from helpers import TESTS
from spin import first_error

MODEL = "kv_slots.pml"
COMPLAINTS = {
    "LOCK_WITHOUT_FENCE": "lock_is_exclusive",
    "UNLOCK_WITHOUT_RELEASE": "nothing_leaks",
    "WORK_WITHOUT_RELEASE": "request_is_whole",
    "DONE_WITHOUT_RELEASE": "request_is_whole",
    "PUBLISH_BEFORE_ALL_WROTE": "request_is_whole",
    "FREE_BEFORE_ALL_READ": "request_is_whole",
    "EVICT_WHILE_READ": "request_is_whole",
    "EVICT_IN_SILENCE": "answer_is_true",
    "EVICT_THE_YOUNGEST": "oldest_goes_first",
    "COUNT_SENDS_AFTER_UNLOCK": "invalid end state",
}
QUICK = "LOCK_WITHOUT_FENCE", "DONE_WITHOUT_RELEASE", "EVICT_WHILE_READ"


@pytest.mark.parametrize("mode", ["put", "get"])
def test_the_protocol_holds(mode, tmp_path):
    assert first_error(MODEL, tmp_path, FAULT=0, EVICTS=mode == "get") is None


@pytest.mark.parametrize(
    "fault", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in COMPLAINTS]
)
def test_a_planted_fault_is_found(fault, tmp_path):
    number = re.search(rf"#define {fault} (\d+)", (TESTS / "models" / MODEL).read_text())[1]
    assert COMPLAINTS[fault] in str(first_error(MODEL, tmp_path, FAULT=number, EVICTS=True))


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (0, None),
        pytest.param(1, "lock_is_exclusive|last_hold_is_seen", marks=pytest.mark.slow),
        pytest.param(2, "last_hold_is_seen", marks=pytest.mark.slow),
        (3, "lock_is_exclusive|last_hold_is_seen"),
        pytest.param(4, "invalid end state", marks=pytest.mark.slow),
    ],
)
def test_the_lock_of_three_parties(fault, complaint, tmp_path):
    error = first_error("kv_lock.pml", tmp_path, FAULT=fault)
    assert re.search(complaint, str(error)) if fault else error is None
