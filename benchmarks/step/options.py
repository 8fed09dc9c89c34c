"""Times a decode step under jx.jit and under jax.jit, in one run.

    python -m benchmarks.step llama llama+int8
    python -m benchmarks.step layers layers+scan layers+int8 layers+nk:8 dispatch
    JAX_NUM_CPU_DEVICES=2 python -m benchmarks.step --tiny llama:1

A case is MODEL[+STYLE...][:ROWS,...], or "dispatch", which is the host's time for a call with 300
arguments and for a tiny step.

    llama    A whole greedy step of Llama-3-8B's shape.
    layers   16 layers of about Llama-3.2-1B's shape, without attention. On a quarter of one GPU,
             a layer takes about as long as one of an 8B model on one of 4 whole GPUs.

    scan     The layers are stacked and scanned.
    nk       The matrices are [N, K].
    int8     The matrices are quantised, with a scale for each output channel. So is fp8.
    f32      The matrices are float32, and cast at use.
    top_p    The step samples: with jx.sample, or with a gather and a sort under jax.jit.

docs/benchmarks.md has the command for the split GPU.
"""

import argparse
import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int = 32
    hidden: int = 4096
    intermediate: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocab: int = 128256
    context: int = 256
    eps: float = 1e-5
    rope_theta: float = 5e5
    llama3_rope: None = None


MODELS = {"llama": Config(), "layers": Config(16, 2048, 8192, 16, eps=1e-6)}
TINY = Config(2, 64, 96, 8, 8, 8, 512, 8)
SIZES = [field.name for field in dataclasses.fields(Config) if field.type is int]
STYLES = ["scan", "nk", "int8", "fp8", "f32", "top_p"]


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    styles: tuple[str, ...]
    rows: tuple[int, ...]
    config: Config

    @property
    def name(self):
        return "+".join([self.model, *self.styles])


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.step",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", default=["llama", "dispatch"], metavar="CASE")
    add("--rows", default="1,8,64", help="for a case that gives none (default: %(default)s)")
    add("--ranks", type=int, help="default: all devices")
    add("--tiny", action="store_true", help="small sizes, for CPU devices")
    for size in SIZES:
        add(f"--{size.replace('_', '-')}", type=int, metavar="N", help="in place of the model's")
    add("--other", type=Path, metavar="CHECKOUT", help="also time this built checkout's jx.jit")
    add("--no-stock", action="store_true", help="leave out jax.jit")
    add("--serial", action="store_true", help="compile one program at a time, to time compiling")
    add("--rounds", type=int, default=3, help="timings of each program (default: %(default)s)")
    add("--seconds", type=float, default=0.1, help="for each timing (default: %(default)s)")
    add("--turns", type=int, default=1200, help="for dispatch (default: %(default)s)")
    add("--kernels", type=int, default=0, metavar="N", help="trace, and list the N slowest")
    add("--json", metavar="PATH")
    options = parser.parse_args()
    if options.other and not (options.other / "jax_ext").is_dir():
        parser.error(f"{options.other} has no jax_ext folder")

    def case(text):
        name, _, rows = text.partition(":")
        model, *styles = name.split("+")
        rows = (rows or options.rows).split(",")
        if model not in MODELS or not set(styles) <= set(STYLES) or not all(map(str.isdigit, rows)):
            parser.error(f"{text} is not MODEL[+STYLE...][:ROWS,...]: see --help")
        sizes = {size: getattr(options, size) for size in SIZES if getattr(options, size)}
        config = dataclasses.replace(TINY if options.tiny else MODELS[model], **sizes)
        return Case(model, tuple(styles), tuple(map(int, rows)), config)

    options.dispatch = "dispatch" in options.cases
    options.cases = [case(text) for text in options.cases if text != "dispatch"]
    return options
