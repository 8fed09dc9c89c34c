"""Every state of the models of a KV link's slots, lock and reset, with and without a fault."""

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
    number = re.search(rf"#define {fault} (\d+)", (TESTS / "protocols" / MODEL).read_text())[1]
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
def test_the_lock_of_three_clients(fault, complaint, tmp_path):
    error = first_error("kv_lock.pml", tmp_path, FAULT=fault)
    assert re.search(complaint, str(error)) if fault else error is None


RESET_COMPLAINTS = {
    "OLD_SOURCE_NOT_FENCED_OFF": "request_is_whole",
    "REPAIR_WITHOUT_THE_LOCK": "request_is_whole|nothing_leaks",
    "KEEP_ALL_THAT_IS_READY": "request_is_whole",
    "KEEP_ALL_THAT_HAS_A_RECORD": "request_is_whole",
    "FREE_WHAT_IS_BEING_READ": "request_is_whole",
    "KEEP_NOTHING": "whole_requests_are_kept",
    "LEAVE_WHAT_IS_BEING_WRITTEN": "nothing_leaks",
}


def test_a_reset_holds_wherever_the_source_dies(tmp_path):
    assert first_error("kv_reset.pml", tmp_path, FAULT=0) is None


@pytest.mark.parametrize(
    ("number", "fault"),
    [
        pytest.param(number, fault, marks=[pytest.mark.slow] * (number != 4))
        for number, fault in enumerate(RESET_COMPLAINTS, 1)
    ],
)
def test_a_fault_planted_in_the_reset_is_found(number, fault, tmp_path):
    error = first_error("kv_reset.pml", tmp_path, FAULT=number)
    assert re.search(RESET_COMPLAINTS[fault], str(error)), error
