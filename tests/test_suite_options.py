"""A run must not pass without running what it was asked to run."""

import pytest
from helpers import ROOT, run_python


@pytest.mark.cpu_only
@pytest.mark.parametrize("option", ["--gpu", "--split-gpu=2"])
def test_a_gpu_run_fails_without_a_gpu(option):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    done = run_python("-m", "pytest", option, __file__, env=hidden, returncode=None)
    assert done.returncode != 0
    assert "no GPU to split" in done.stderr or "JAX finds none" in done.stderr


@pytest.mark.cpu_only
def test_only_the_expected_skips_pass(tmp_path):
    (tmp_path / "conftest.py").symlink_to(ROOT / "tests" / "conftest.py")
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('absent')")
    (tmp_path / "test_cases.py").write_text(
        "import pytest\n"
        "def test_expected(): pytest.skip('needs a GPU')\n"
        "def test_in_the_body(): pytest.skip('needs spin')\n"
        "@pytest.mark.skipif(True, reason='needs nvcc')\n"
        "def test_by_a_mark(): pass\n"
    )
    settings = {"JAX_EXT_MAY_SKIP": "needs a GPU", "PYTEST_ADDOPTS": None}
    arguments = "--continue-on-collection-errors", tmp_path
    output = run_python("-m", "pytest", *arguments, env=settings, returncode=1).stdout
    assert "1 failed, 1 skipped, 2 errors" in output
    assert "test_cases.py::test_by_a_mark: needs nvcc" in output
