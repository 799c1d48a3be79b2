"""Compare runs: print their table, best first, and write one HTML page of their curves."""

import argparse
import signal

from shardwright.arguments import path_or_url, positive
from shardwright.errors import reported
from shardwright.report.curves import RunCurves, curves_of, token_axis
from shardwright.report.page import check_destination, write_page
from shardwright.report.ranking import rank_runs
from shardwright.report.runs import find_runs, read_run
from shardwright.report.scaling import DEFAULT_EXTRAPOLATION, fit_scaling_law, scaling_points
from shardwright.report.table import print_runs, printable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders",
        type=path_or_url,
        nargs="+",
        metavar="RUN_OR_SWEEP",
        help="a run folder, a sweep, or a folder of those",
    )
    parser.add_argument("--out", type=path_or_url, default="report.html", metavar="FILE", help="default: %(default)s")
    parser.add_argument(
        "--scaling",
        type=positive(float),
        nargs="?",
        const=0,
        metavar="PARAMETERS",
        help="fit a scaling law, and predict the loss of a model of that size; "
        f"default: {DEFAULT_EXTRAPOLATION} × the largest",
    )
    args = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # This ends the command quietly under `| head`.
    with reported(interrupted=""):
        check_destination(args.out)
        runs = []
        curves = {}
        for folder in find_runs(args.folders):
            run, rows = read_run(folder)
            runs.append(run)
            curves[folder] = RunCurves(curves_of(rows), token_axis(rows))  # So only one run's rows are in memory.
        groups = rank_runs(runs)
        law = None if args.scaling is None else fit_scaling_law(scaling_points(runs), args.scaling)
        write_page(args.out, groups, curves, law)
        print_runs(groups)
        if law:
            print("", *law.describe(), sep="\n")
        print(f"\nCurves: {printable(str(args.out))}")


if __name__ == "__main__":
    main()
