"""A training step's speed and memory, beside the peers'.

The small workloads are measured on the CPU. The others are measured on a GPU where there is one and they fit it, and
otherwise modelled on the mock H100.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.measure import machine
from benchmarks.modelled import DEVICE, compare_on_mock
from benchmarks.race import Runner, in_turns, one_by_one, print_table
from benchmarks.workloads import CPU, GPU, ONE_GPU, BenchmarkEntry
from shardwright.devices import DEVICES, peak_flops
from shardwright.errors import reported
from shardwright.launch.machine import fit_to_machine
from shardwright.launch.run import plan_start
from shardwright.models.flops import training_flops
from shardwright.verify.mock.gpu import mock_gpu

WORKLOADS = CPU | GPU


def measure(name: str, entries: dict[str, BenchmarkEntry], args: argparse.Namespace, gpu: str | None) -> bool:
    """Print the times, and return whether all entries ran."""
    workload = WORKLOADS[name]
    runners = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, (label, entry) in enumerate(entries.items()):
            config = fit_to_machine(workload.config(f"{folder}/{number}", entry, args.toy), int(bool(gpu)), None)
            runners[label] = Runner(entry.trainer, plan_start(config, print), entry.threads, args.profile)
        race = one_by_one if name in GPU else in_turns
        results = race(runners, args.turns or workload.turns, steps=1)
    ours = [label for label in results if label.startswith("shardwright")]
    print_table(results, ours or list(results)[:1], base_is_ours=bool(ours))
    turns = results.get("shardwright")
    peak = peak_flops(gpu, "bf16") if gpu else None
    if turns and peak:
        speed = statistics.median(turn.tokens_per_s for turn in turns)
        print(f"Our MFU in bf16 is {speed * training_flops(runners['shardwright'].start.config) / peak:.1%}")
    return all(results.values())


def run(name: str, args: argparse.Namespace, gpu: str | None) -> bool:
    """Measure or model one workload, and return whether all its entries ran."""
    workload = WORKLOADS[name]
    entries = {label: entry for label, entry in workload.entries.items() if not args.only or label in args.only}
    is_modelled = name in GPU and (args.mock or name not in ONE_GPU or not (gpu or args.toy))
    where = f"modelled for {workload.gpus} × {DEVICE}" if is_modelled else f"measured on {gpu or 'the CPU'}"
    print(f"\n{name}, {where}: {workload.arguments}", flush=True)
    if not is_modelled:
        return measure(name, entries, args, gpu)
    with mock_gpu(DEVICE, DEVICES[DEVICE]) as mock:
        return compare_on_mock(mock, workload, entries, args.toy, args.kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="|".join(WORKLOADS), help="by default, all for this machine")
    parser.add_argument("--mock", action="store_true", help="model the GPU workloads, even beside a GPU")
    parser.add_argument("--kernels", action="store_true", help="list each modelled entry's kernels and collectives")
    parser.add_argument("--turns", type=int)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the entries to run")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="append a table of each measured entry's kernels")
    parser.add_argument("--toy", action="store_true", help="shrink the models, to see that it all runs")
    args = parser.parse_args()
    names = args.workloads or list(GPU if args.mock or torch.cuda.device_count() else WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}; choose among {', '.join(WORKLOADS)}")
    for name in names:
        if args.only and not WORKLOADS[name].entries.keys() & args.only:
            parser.error(f"the entries of {name} are: {'; '.join(WORKLOADS[name].entries)}")
    if CPU.keys() & names:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(machine("torch", "megatron-core"))
    with reported(interrupted=""):
        if failed := [name for name in names if not run(name, args, gpu)]:
            sys.exit(f"an entry failed in {' and '.join(failed)}")


if __name__ == "__main__":
    main()
