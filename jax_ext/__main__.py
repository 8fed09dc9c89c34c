"""`python -m jax_ext run | check | bench | soak`."""

import argparse
import os
import sys

import jax

from jax_ext._commands import run
from jax_ext._runtime import MAX_RANKS

_CPU_RANKS = 4


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 0 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    from jax_ext._commands import bench, check, soak  # Here, so that `run` does not wait for them.

    parser = argparse.ArgumentParser(prog="python -m jax_ext")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help=run.__doc__)
    added = {}
    for module in check, bench, soak:
        name = module.__name__.rpartition(".")[2]
        added[module] = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        added[module].set_defaults(run=module.run)
        added[module].add_argument(
            "--ranks",
            type=int,
            choices=range(1, MAX_RANKS + 1),
            metavar="N",
            help=f"default: every GPU, or {_CPU_RANKS} CPU devices",
        )
    added[bench].add_argument("--json", metavar="PATH", help="also write the table to this file")
    added[soak].add_argument("--calls", type=_count, default=100_000, help="default: %(default)s")
    added[soak].add_argument("--seed", type=_count, default=0, help="chooses the mix of calls")
    return parser


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        return run.main(sys.argv[2:])
    from jax_ext._commands.ranks import line

    parser = _parser()
    options = vars(parser.parse_args())
    command, ranks = options.pop("run"), options.pop("ranks")
    # These two matter only where there is no GPU. With fewer threads, queued programs can hang.
    jax.config.update("jax_num_cpu_devices", ranks or _CPU_RANKS)
    os.environ.setdefault("PJRT_NPROC", str(max(2 * (ranks or _CPU_RANKS), os.cpu_count() or 1)))
    devices = jax.local_devices()
    if ranks and ranks > len(devices):
        parser.error(f"--ranks is {ranks}, but there are only {len(devices)} devices")
    try:
        passed = command(line(devices[: ranks or MAX_RANKS]), **options)
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
