"""Every state of the models of the matmul chain and of its pipeline, with and without a fault."""

import re

import pytest
from helpers import TESTS
from spin import first_error

WRONG, DIRTY, DEADLOCK = (
    r"assertion violated \(\(value",
    r"assertion violated \(memory",
    "invalid end",
)
COMPLAINTS = {
    "RELAXED_COUNTER": WRONG,
    "COUNTER_NOT_RESET": DIRTY,
    "FIRST_READER_RESETS": f"{DEADLOCK}|{DIRTY}",
    "WAITS_FOR_ONE_WRITER": WRONG,
    "SLICE_WAITS_BEFORE_SENDING": DEADLOCK,
    "SLICES_NOT_CLEARED": DIRTY,
    "LOADER_READS_EPOCH_LATE": DEADLOCK,
    "GRID_EXCEEDS_SMS": DEADLOCK,
    "STALE_INPUT_IGNORED": WRONG,
}

pytestmark = pytest.mark.cpu_only


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def chain_error(folder, fault=None, **defines):
    text = (TESTS / "protocols" / "chain.pml").read_text()
    number = re.search(rf"#define {fault} (\d+)", text)[1] if fault else 0
    return first_error("chain.pml", folder, FAULT=number, **{"LAUNCHES": 3} | defines)


@pytest.mark.parametrize("two_shot", [False, True])
def test_the_chain_is_right(two_shot, tmp_path):
    assert chain_error(tmp_path, TWO_SHOT=two_shot) is None


@pytest.mark.parametrize(
    ("two_shot", "launches", "fault"),
    [(True, 1, None), slow(True, 2, None), slow(False, 1, None), slow(True, 2, "GRID_EXCEEDS_SMS")],
)
def test_a_timeout_gives_nan_and_never_a_wrong_result(two_shot, launches, fault, tmp_path):
    assert chain_error(tmp_path, fault, TWO_SHOT=two_shot, LAUNCHES=launches, TIMEOUTS=1) is None


@pytest.mark.parametrize("fault", [f if f == "RELAXED_COUNTER" else slow(f) for f in COMPLAINTS])
def test_a_fault_planted_in_the_chain_is_found(fault, tmp_path):
    timeouts = {"TIMEOUTS": 1, "LAUNCHES": 1} if fault == "STALE_INPUT_IGNORED" else {}
    error = chain_error(tmp_path, fault, TWO_SHOT=True, **timeouts)
    assert re.match(COMPLAINTS[fault], str(error)), error


@pytest.mark.parametrize(("slots", "groups", "most"), [(5, 2, 3), slow(4, 2, 4), slow(5, 4, 1)])
def test_the_pipeline_is_right_with_the_most_loads_in_flight(slots, groups, most, tmp_path):
    assert first_error("pipeline.pml", tmp_path, SLOTS=slots, GROUPS=groups, IN_FLIGHT=most) is None


@pytest.mark.parametrize(
    "fault",
    [
        {"IN_FLIGHT": 4},
        slow({"SLOTS": 4, "IN_FLIGHT": 4, "NO_BARRIER": 1}),
        slow({"RELEASES_BEFORE_READING": 1}),
    ],
    ids=str,
)
def test_a_fault_planted_in_the_pipeline_is_found(fault, tmp_path):
    size = {"SLOTS": 5, "GROUPS": 2, "IN_FLIGHT": 3}
    assert first_error("pipeline.pml", tmp_path, **size | fault).startswith(
        "assertion violated (data"
    )
