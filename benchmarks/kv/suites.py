"""The command line of a benchmark that has several suites."""

from pathlib import Path

from benchmarks.harness import report


def run_suites(parser, *suites):
    """A suite takes the parsed options and yields rows. `parser` has the script's own options."""
    by_name = {suite.__name__: suite for suite in suites}
    parser.add_argument("suites", nargs="*", default=list(by_name), help=", ".join(by_name))
    parser.add_argument("--json", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.json:
        options.json.mkdir(parents=True, exist_ok=True)
    for name in options.suites:
        rows = []
        for row in by_name[name](options):
            rows.append(row)
            print(*(f"{v:.1f}" if isinstance(v, float) else v for v in row.values()), flush=True)
        report(f"KV: {name}", rows, options.json and options.json / f"kv_{name}.json")
