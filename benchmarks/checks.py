"""What `train.deterministic` and the health metrics add to a step of 16,384 tokens on one GPU or one CPU thread."""

import argparse
import statistics
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.measure import machine
from benchmarks.optimizer import WORKLOADS, seconds
from benchmarks.workloads import ONE_GPU
from shardwright.conf.schema import Config
from shardwright.data.blend import Blend
from shardwright.launch.local import run_ranks
from shardwright.launch.machine import fit_to_machine
from shardwright.models.output import Prediction
from shardwright.parallel.world import World
from shardwright.training.fingerprints import Fingerprints
from shardwright.training.monitor import Monitor
from shardwright.training.random_samples import random_batch
from shardwright.training.trainer import Trainer
from shardwright.training.usage import keep_freed_memory
from shardwright.verify.parity import randomised_trainer

TOKENS = 16_384


def measure(world: World, config: Config, turns: int) -> None:
    """The two modes take turns, so that both meet the same machine."""
    keep_freed_memory()
    train = config.train
    samples = np.arange(train.global_batch_size).reshape(-1, train.micro_batch_size)
    batch, plain = random_batch(config, samples), randomised_trainer(world, config)
    exact = randomised_trainer(world, replace(config, train=replace(train, deterministic=True)))
    monitor, prints = Monitor(plain, config, Blend([], [])), Fingerprints(exact)

    def step(trainer: Trainer) -> None:
        torch.use_deterministic_algorithms(trainer is exact)
        trainer.step(1, batch, 1e-4, [prints.observe] * (trainer is exact))

    def health() -> None:
        monitor.before_step(batch, samples)
        monitor.norms()()

    by_source = partial(plain.read, plain.inputs(batch), Prediction.losses)
    actions = [partial(step, exact), partial(step, plain), health, by_source]
    times = [[seconds(action, 1) for action in actions] for _ in range(1 + turns)][1:]
    of_exact, of_health, of_sources = (statistics.median(row[n] / row[1] for row in times) for n in (0, 2, 3))
    print(f"  a step takes {1000 * statistics.median(row[1] for row in times):,.0f} ms")
    print(f"  train.deterministic adds {of_exact - 1:.1%}")
    every = train.health_every
    print(
        f"  health metrics add {of_health / every:.3%}, or {(of_health + of_sources) / every:.3%} with several sources"
    )


def main() -> None:
    parser, gpus = argparse.ArgumentParser(description=__doc__), min(torch.cuda.device_count(), 1)
    parser.add_argument(
        "workloads", nargs="*", default=ONE_GPU if gpus else ["llama-4096"], metavar="|".join(WORKLOADS)
    )
    parser.add_argument("--turns", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}; " if gpus else "", machine("torch"), sep="")
    for name in args.workloads:
        config = WORKLOADS[name].config("unused")
        samples = TOKENS // config.train.seq_length
        size = min(config.train.micro_batch_size or 1, samples)
        config = replace(config, train=replace(config.train, global_batch_size=samples, micro_batch_size=size))
        print(name, flush=True)
        run_ranks(config.parallel, measure, fit_to_machine(config, gpus, None), args.turns, on_gpus=bool(gpus))


if __name__ == "__main__":
    main()
