import pytest
from spin import first_error

PAIR = {"RANKS": 2, "ROUNDS": 6, "LONGEST": 2}
TRIO = {"RANKS": 3, "ROUNDS": 4, "LONGEST": 1}
IMPATIENT = PAIR | {"ROUNDS": 4, "TIMEOUTS": 1}

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("size", [PAIR, TRIO, IMPATIENT], ids=["pair", "trio", "timeouts"])
def test_rounds_of_every_length_are_safe(size, tmp_path):
    assert first_error("team.pml", tmp_path, **size) is None


@pytest.mark.parametrize("fault", ["HALVES", "NO_FENCE", "NO_CLEARING", "ONE_WAY"])
def test_a_planted_fault_is_caught(fault, tmp_path):
    error = first_error("team.pml", tmp_path, **PAIR, **{fault: 1})
    assert error.startswith(("assertion violated", "invalid end state"))
    assert "array index" not in error
