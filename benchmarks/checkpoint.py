"""Measure how long saving a checkpoint stalls training, with a blocking and with a background save."""

import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout

from benchmarks.measure import machine
from shardwright.conf.parse import parse
from shardwright.conf.schema import Config
from shardwright.launch.build_trainer import build_trainer
from shardwright.launch.local import run_ranks
from shardwright.launch.machine import fit_to_machine
from shardwright.launch.run import plan_start
from shardwright.parallel.world import World
from shardwright.training.loop import Loop
from shardwright.training.run_folder import RunFolder
from shardwright.training.start import Start

TURNS = 9
STEPS = 3  # These are enough steps for the background writer to finish.
MODEL = {"num_layers": 4, "hidden_size": 512, "ffn_hidden_size": 2048, "num_attention_heads": 8, "vocab_size": 32000}


def measure(world: World, start: Start) -> tuple[int, list[dict[str, float]]]:
    """Return the number of parameters, and the seconds that each kind of save cost in each turn."""
    loop = Loop(build_trainer(world, start), start)

    def timed(*actions: Callable[[], object]) -> float:
        began = time.perf_counter()
        for action in actions:
            action()
        return time.perf_counter() - began

    steps = [loop.train_step] * STEPS
    timed(*steps)  # These steps are the warm-up.
    turns = []
    for _ in range(TURNS):
        blocking = timed(lambda: loop.saver.save(blocking=True))
        steps_alone = timed(*steps)
        background = timed(lambda: loop.saver.save(blocking=False))
        steps_while_saving = timed(*steps, loop.saver.finish)
        lost = background + steps_while_saving - steps_alone
        turns.append({"blocking": blocking, "background": background, "lost": lost})
    return loop.usage.parameters, turns


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(machine("torch", "megatron-core"))
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        train = {"global_batch_size": 2, "seq_length": 256}
        config = parse(Config, {"model": MODEL, "train": train, "run": {"dir": folder}})
        config = fit_to_machine(config, gpus=0, ranks=None)
        start = plan_start(config, print)
        with RunFolder(start.folder).claimed(start):
            ((parameters, turns),) = run_ranks(config.parallel, measure, start)
    print(f"{parameters:,} parameters, {12 * parameters / 1e6:,.0f} MB a checkpoint. Medians of {TURNS} turns:")
    labels = {
        "blocking": "a blocking save stalls",
        "background": "a background save stalls",
        "lost": "with the slowing of later steps",
    }
    for key, label in labels.items():
        values = [turn[key] for turn in turns]
        ratio = statistics.median(turn[key] / turn["blocking"] for turn in turns)
        spread = f"{min(values):.3f} to {max(values):.3f}"
        print(f"{label:32}{statistics.median(values):7.3f} s  ({spread}){ratio:7.2f} ×")
    print(f"The first background save, whose copy is new memory, stalls {turns[0]['background']:.3f} s.")


if __name__ == "__main__":
    main()
