"""Run the GPU tests, then the benchmark: most valuable first, within a time limit, and writing results as they come."""

import argparse
import os
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks.kit.pack import PYTHON

SOURCE = Path(__file__).resolve().parents[2]
# What the kit expects the machine to have.
EXPECTED = "torch triton numpy transformers fsspec rich yaml pytest xdist hypothesis"


class Job(NamedTuple):
    """One Python command that the kit runs."""

    name: str
    arguments: list[str]  # of Python
    log: str  # the file that its output is appended to
    share: float  # the most of the whole time that it may take


def jobs(out: Path, on_cpu: bool) -> list[Job]:
    """List the jobs, most valuable first. Within the tests, tests/gpu/conftest.py sets the order."""
    workers = max(len(os.sched_getaffinity(0)) - 2, 1)
    tests = ["-m", "pytest", "-v", "-m", "gpu", "tests/gpu", f"--device={'cpu' if on_cpu else 'cuda'}"]
    tests += [f"--numprocesses={workers}", "--maxschedchunk=1", "--tb=short", "-p", "no:cacheprovider"]

    def benchmark(workload: str, entry: str) -> Job:
        arguments = ["-m", "benchmarks.step", workload, "--turns=3", "--only", entry]
        if on_cpu:
            arguments.append("--toy")
        if entry.startswith("shardwright"):
            arguments.append(f"--profile={out / 'profiles.txt'}")
        return Job(f"{workload}: {entry}", arguments, "benchmark.txt", 0.25)

    return [
        Job("tests", tests, "tests.txt", 0.45),
        benchmark("olmo2-1b", "shardwright"),
        benchmark("olmo2-1b", "OLMo-core"),
        benchmark("olmo2-1b", "shardwright, fp8"),
        benchmark("gpt2-124m", "shardwright"),
    ]


def run(job: Job, seconds: float, out: Path, environment: dict[str, str]) -> str:
    """Run a job for at most `seconds`, and return its outcome in words."""
    if job.name == "tests":  # Every worker has one core.
        environment = environment | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with (out / job.log).open("a") as log:
        options = {"cwd": SOURCE, "env": environment, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen([sys.executable, *job.arguments], start_new_session=True, **options)
    try:
        return "failed" if process.wait(max(seconds - 5, 0)) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # On this signal pytest prints its failures so far.
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return "cut short"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> None:
    began = time.monotonic()
    kit = SOURCE.parent
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=kit / "results", help="default: results, in the kit")
    parser.add_argument("--seconds", type=float, default=520, help="the limit for all of it (default: %(default)s)")
    parser.add_argument("--only", default="", metavar="TEXT", help="run just the jobs with this in their names")
    parser.add_argument("--cpu", action="store_true", help="run through at a toy size, without a GPU")
    args = parser.parse_args()
    if not sys.version.startswith(f"{PYTHON}."):
        sys.exit(f"error: the kit's wheels are for Python {PYTHON}. Name that interpreter in the variable PYTHON.")
    if missing := [name for name in EXPECTED.split() if not find_spec(name)]:
        sys.exit(f"error: the kit expects {', '.join(missing)} on this machine, and {sys.executable} lacks it.")
    out = args.out.resolve()
    chosen = [job for job in jobs(out, args.cpu) if args.only in job.name]
    if not chosen:
        parser.error(f"no job has {args.only!r} in its name")
    for wheel in (kit / "wheels").glob("*.whl"):
        zipfile.ZipFile(wheel).extractall(kit / "packages")
    environment = os.environ | {"PYTHONPATH": f"{SOURCE}:{kit / 'packages'}", "PYTHONUNBUFFERED": "1"}
    out.mkdir(parents=True, exist_ok=True)

    outcomes = []
    for job in chosen:
        start = time.monotonic()
        seconds = min(began + args.seconds - start, args.seconds * (1 if args.only else job.share))
        outcomes.append(run(job, seconds, out, environment) if seconds > 10 else "not reached")
        line = f"{job.name:36} {outcomes[-1]:12} {time.monotonic() - start:4.0f} s  {job.log}"
        print(line, flush=True)
        with (out / "summary.txt").open("a") as summary:
            print(line, file=summary)
    print(f"The results are in {out}. --only gives a job that was cut short the whole time.")
    sys.exit(any(outcome != "passed" for outcome in outcomes))


if __name__ == "__main__":
    main()
