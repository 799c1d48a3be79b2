"""What Muon and full sharding add to a step of 131,072 tokens on one rank: on a GPU, or else on the CPU."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.measure import machine
from benchmarks.workloads import CPU, GPU, ONE_GPU
from shardwright.conf.schema import Config
from shardwright.launch.local import run_ranks
from shardwright.launch.machine import fit_to_machine
from shardwright.parallel.world import World
from shardwright.training.random_samples import random_batch
from shardwright.training.trainer import Trainer
from shardwright.training.usage import keep_freed_memory

TOKENS = 131_072
WORKLOADS = CPU | GPU


def seconds(action: Callable[[], object], turns: int) -> float:
    """Return the median time of an action, including the GPU's work."""
    times = []
    for _ in range(turns):
        began = time.perf_counter()
        action()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def passes_and_update(world: World, config: Config, turns: int) -> tuple[float, float]:
    """Return the seconds of a step's forward and backward passes, and those of its update."""
    train = config.train
    trainer = Trainer(world, config, end_id=0)
    # The weights must be random, since a GPU multiplies zeros faster. Vectors are mostly norm gains, and lie near 1.
    for piece in trainer.optimizer.pieces("weight"):
        piece.values.normal_(mean=1.0 if len(piece.shape) == 1 else 0.0, std=0.02)
    trainer.optimizer.start(0)
    batch = trainer.inputs(random_batch(config, np.arange(train.global_batch_size).reshape(-1, train.micro_batch_size)))
    result = trainer.compute_gradients(1, batch[:1])._replace(grad_norm=2.0)  # With this norm the update clips.
    passes = seconds(partial(trainer.compute_gradients, 1, batch), turns)
    trainer.update(result, 1e-4)
    return passes, seconds(partial(trainer.update, result, 1e-4), 9)


def measure(world: World, config: Config, turns: int) -> None:
    """Print a line for AdamW, for Muon, and for AdamW with FSDP."""
    keep_freed_memory()
    base = 0.0
    for rule, shard in ("adamw", "optimizer"), ("muon", "optimizer"), ("adamw", "full"):
        variant = replace(
            config, optim=replace(config.optim, name=rule), parallel=replace(config.parallel, shard=shard)
        )
        passes, update = passes_and_update(replace(world, layout=variant.parallel), variant, turns)
        gc.collect()
        base = base or passes
        print(f"{rule:6} shard={shard:10} passes {1000 * passes:9,.1f} ms, update {1000 * update:7,.1f} ms", end="")
        print(f", which is {update / base:.2%} of the first passes", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    gpus = min(torch.cuda.device_count(), 1)
    parser.add_argument(
        "workloads", nargs="*", default=ONE_GPU if gpus else ["llama-4096"], metavar="|".join(WORKLOADS)
    )
    parser.add_argument("--turns", type=int, default=3 if gpus else 1, help="of the passes (default: %(default)s)")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}; " if gpus else "", machine("torch"), sep="")
    for name in args.workloads:
        config = WORKLOADS[name].config("unused")
        config = replace(config, train=replace(config.train, global_batch_size=TOKENS // config.train.seq_length))
        print(name, flush=True)
        run_ranks(config.parallel, measure, fit_to_machine(config, gpus, None), args.turns, on_gpus=bool(gpus))


if __name__ == "__main__":
    main()
