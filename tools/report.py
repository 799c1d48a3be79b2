"""Compare runs: print their table, best first, and write one HTML page of their curves."""

import argparse
import signal
from pathlib import Path

from shardwright.arguments import local_path, positive
from shardwright.errors import reported
from shardwright.report.curves import curves_of
from shardwright.report.page import check_destination, write_page
from shardwright.report.ranking import ranked
from shardwright.report.runs import find_runs, read_run
from shardwright.report.scaling import LARGER, fit, sizes_of
from shardwright.report.table import print_runs, printable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folders", type=Path, nargs="+", metavar="RUN_OR_SWEEP", help="a run folder, a sweep, or a folder of those")
    add("--out", type=local_path, default="report.html", metavar="FILE", help="default: %(default)s")
    add(
        "--scaling",
        type=positive(float),
        nargs="?",
        const=0,
        metavar="PARAMETERS",
        help=f"fit a scaling law, and predict the loss of a model of that size; default: {LARGER} × the largest",
    )
    args = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    with reported(interrupted=""):
        check_destination(args.out)
        runs, curves = [], {}
        for folder in find_runs(args.folders):
            run, rows = read_run(folder)
            runs.append(run)
            curves[folder] = curves_of(rows)  # at once, so that only one run's rows are in memory
        groups = ranked(runs)
        law = None if args.scaling is None else fit(sizes_of(runs), args.scaling)
        write_page(args.out, groups, curves, law)
        print_runs(groups)
        if law:
            print("", *law.describe(), sep="\n")
        print(f"\nCurves: {printable(str(args.out))}")


if __name__ == "__main__":
    main()
