"""What importing the package does to JAX, and what it says of a jax that it cannot use."""

from helpers import run_script


def test_importing_replaces_nothing_of_jax():
    run_script("""
        import sys
        import jax, jax.extend, jax.interpreters.mlir

        def names():
            modules = [m for m in sys.modules.items() if m[0].split(".")[0] in ("jax", "jaxlib")]
            return {(name, k): v for name, module in modules for k, v in vars(module).items()}

        before = names()
        from jax_ext import *
        after = names()
        assert len(before) > 10_000
        assert [name for name, value in before.items() if after[name] is not value] == []
    """)


def test_install_and_a_program_on_one_device_import_no_op():
    run_script("""
        import sys
        import jax, jax_ext

        jax_ext.install()
        assert jax.jit(lambda x: 2 * x)(3) == 6
        loaded = {name.split(".")[1] for name in sys.modules if name.startswith("jax_ext.")}
        assert loaded == {"_compat", "_compat_jaxpr", "_native", "_rewrite", "_runtime"}, loaded
        assert set(jax_ext.__all__) <= set(dir(jax_ext)) and not hasattr(jax_ext, "Ragged")
    """)


def test_a_missing_private_name_gives_one_error_with_the_versions_that_work():
    source = "import jax._src.core as core; del core.trace_state_clean; import jax_ext"
    stderr = run_script(source, returncode=1).stderr
    assert stderr.count("Traceback") == 1
    assert "trace_state_clean" in stderr.splitlines()[-1]
    assert "It works with jax 0.10.2 to 0.12.2" in stderr.splitlines()[-1]
