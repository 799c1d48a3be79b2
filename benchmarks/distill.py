"""How many steps and seconds pruning and distillation save: `+exp=tiny_distill` against its shape trained from scratch.

Each seed has its own teacher, which is `+exp=tiny`. Both learning rates are tuned on the first seed.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import machine
from shardwright.report.table import aligned
from shardwright.stored.metrics import read_metrics

_SEEDS = (0, 1, 2)
_RATES = (1e-3, 2e-3, 4e-3, 8e-3)
_TOKENS_IN_A_STEP = 8 * 128
# These turn the experiment into the same model with random weights, and the schedule of `+exp=tiny`.
_FROM_SCRATCH = "recipe=pretrain", "init_from=null", "model.kv_channels=32", "train.steps=1500", "optim.warmup_steps=50"


class Outcome(NamedTuple):
    """A finished run. Its seconds are its steps times the median step's, without start-up and validation."""

    rate: float
    steps: int
    seconds: float
    val_loss: float


def train(folder: Path, *arguments: str) -> Outcome:
    """Run `train.py`, which does nothing if `folder` has the finished run."""
    command = [sys.executable, "-m", "shardwright", "train", *arguments, f"run.dir={folder}", "eval.every=1500"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    rows = [row for row in read_metrics(folder) if row["step"]]
    step_seconds = _TOKENS_IN_A_STEP / statistics.median(row["tokens_per_s"] for row in rows)
    return Outcome(max(row["lr"] for row in rows), len(rows), len(rows) * step_seconds, rows[-1]["val_loss"])


def tuned(run: Callable[[int, float], Outcome], rates: Sequence[float]) -> list[Outcome]:
    """Return an outcome for each seed, at the learning rate that is best for the first."""
    losses = {rate: run(_SEEDS[0], rate).val_loss for rate in rates}
    print("Validation loss by learning rate:", ", ".join(f"{rate:g}: {loss:.4f}" for rate, loss in losses.items()))
    return [run(seed, min(rates, key=losses.__getitem__)) for seed in _SEEDS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/bench-distill"), help="the folder for the runs")
    parser.add_argument("--steps", type=int, default=300, help="the steps of distillation")
    args = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    print(machine("torch", "megatron-core"))

    def from_scratch(seed: int, rate: float) -> Outcome:
        folder = args.runs / f"scratch-{rate:g}-{seed}"
        return train(folder, "+exp=tiny_distill", *_FROM_SCRATCH, f"seed={seed}", f"optim.lr={rate}")

    def distilled(seed: int, rate: float) -> Outcome:
        teacher = args.runs / f"tiny-{seed}"
        train(teacher, "+exp=tiny", f"seed={seed}")
        folder = args.runs / f"distilled-{args.steps}-{rate:g}-{seed}"
        settings = f"init_from={teacher}", f"seed={seed}", f"optim.lr={rate}", f"train.steps={args.steps}"
        return train(folder, "+exp=tiny_distill", *settings)

    rows = [["student", "seed", "learning rate", "steps", "seconds", "validation loss"]]
    for name, run in {"from scratch": from_scratch, "pruned and distilled": distilled}.items():
        for seed, outcome in zip(_SEEDS, tuned(run, _RATES), strict=True):
            rate, steps, seconds, loss = outcome
            rows.append([name, str(seed), f"{rate:g}", f"{steps:,}", f"{seconds:.1f}", f"{loss:.4f}"])
    print(*aligned(rows, right=range(1, len(rows[0]))), sep="\n")


if __name__ == "__main__":
    main()
