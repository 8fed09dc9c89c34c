import pytest
from helpers import on_gpu
from processes import fakes
from processes.jobs import Job


@pytest.fixture(scope="package")
def job():
    """Four ranks in three processes, or in four on GPUs, where XLA needs equally many in each."""
    with Job([1, 1, 1, 1] if on_gpu() else [2, 1, 1]) as started:
        yield started


@pytest.fixture(scope="package")
def fake_libraries(tmp_path_factory):
    fakes.build(folder := tmp_path_factory.mktemp("driver"))
    return folder


@pytest.fixture(scope="package")
def fake_job(fake_libraries):
    with fakes.job(fake_libraries) as started:
        yield started


@pytest.fixture
def fake(fake_job):
    """Every test must leave nothing allocated, and break no rule of the driver's."""
    before = fake_job.run(fakes.held)
    yield fake_job
    held, broken_rules = zip(*fake_job.run(fakes.restore), strict=True)
    assert list(held) == before
    assert not any(broken_rules), [process.log() for process in fake_job.processes]
