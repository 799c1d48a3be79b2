"""Timing trainers against each other, each in processes of its own."""

import io
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks.measure import peak_megabytes
from benchmarks.peers import PEERS, StepFunction
from shardwright.cores import spin_briefly
from shardwright.launch.machine import set_cuda_max_connections
from shardwright.training.start import Start

WARM_UP_STEPS = 2


class Runner(NamedTuple):
    """A trainer, ours or a peer, with the run that it is timed on."""

    trainer: str
    start: Start
    threads: int | None = None
    profile: Path | None = None  # The kernels of one more step are appended to this file.


class Turn(NamedTuple):
    """The measurement of a few consecutive steps."""

    tokens_per_s: float
    megabytes: float  # the peak so far: of a GPU's tensors, or of the process


@contextmanager
def _our_step(start: Start) -> Iterator[StepFunction]:
    """Yield the body of `train.py`'s loop: loader, forward, backward, clipping, optimizer, metrics and progress."""
    # These are not imported at the top, where megatron-core would add to a peer's memory.
    from shardwright.launch.build_trainer import build_trainer
    from shardwright.parallel.world import join
    from shardwright.progress import Progress
    from shardwright.training.loop import Loop
    from shardwright.training.run_folder import RunFolder

    with (
        join(start.config.parallel, f"file://{start.folder}.{start.config.train.micro_batch_size}.store") as world,
        RunFolder(start.folder).claimed(start) if world.is_leader else nullcontext(),
        redirect_stdout(io.StringIO()),
    ):
        yield partial(Loop(build_trainer(world, start), start).advance, Progress(start.last_step))


def _serve(runner: Runner, rank: int, parent: Connection) -> None:
    """Be one rank, and time as many steps as the parent asks for, until it asks for none."""
    os.environ["RANK"] = str(rank)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if runner.threads:
        torch.set_num_threads(runner.threads)
    config = runner.start.config
    set_cuda_max_connections(config)
    tokens = config.train.global_batch_size * config.train.seq_length
    try:
        peer = PEERS.get(runner.trainer)
        with nullcontext(peer(config, "nccl")) if peer else _our_step(runner.start) as step:
            is_gpu = torch.cuda.is_available()
            while steps := parent.recv():
                began = time.perf_counter()
                for _ in range(steps):
                    step()
                if is_gpu:
                    torch.cuda.synchronize()
                speed = steps * tokens / (time.perf_counter() - began)
                parent.send(Turn(speed, torch.cuda.max_memory_allocated() / 1e6 if is_gpu else peak_megabytes()))
            if runner.profile:
                _profile(step, runner, is_gpu)
    except torch.OutOfMemoryError:
        parent.send(None)


def _profile(step: StepFunction, runner: Runner, is_gpu: bool) -> None:
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CUDA if is_gpu else kinds.CPU]) as profile:
        step()
    key = "self_device_time_total" if is_gpu else "self_cpu_time_total"
    config = runner.start.config
    with runner.profile.open("a") as file:
        print(f"{config.model.num_layers} layers × {config.model.hidden_size}, {config.train.precision}", file=file)
        print(profile.key_averages().table(key, row_limit=40, max_name_column_width=100), file=file)


@contextmanager
def _started(runner: Runner) -> Iterator[Callable[[int], Turn]]:
    """Start a runner's ranks, and yield a function that times a number of steps by the slowest rank."""
    context = multiprocessing.get_context("spawn")
    pipes = []
    processes = []

    def turn(steps: int) -> Turn:
        for pipe in pipes:
            pipe.send(steps)
        turns = [pipe.recv() for pipe in pipes]
        if None in turns:
            raise MemoryError
        return min(turns)

    try:
        for rank in range(runner.start.config.parallel.world_size):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(runner, rank, theirs)))
            with mock.patch.dict(os.environ):
                if runner.trainer == "shardwright":  # train.py does this too. The peers keep OpenMP's default.
                    spin_briefly()
                processes[-1].start()
            theirs.close()
            pipes.append(ours)
        turn(WARM_UP_STEPS)
        yield turn
        for pipe in pipes:
            pipe.send(0)
        for process in processes:
            process.join(30)
    finally:
        for process in processes:
            process.kill()
            process.join()


def in_turns(runners: dict[str, Runner], turns: int, steps: int) -> dict[str, list[Turn]]:
    """Time all runners in alternation, so that a slow spell of the machine hits all of them."""
    with ExitStack() as stack:
        timers = {}
        for name, runner in runners.items():
            print(f"Warming up {name}", flush=True)
            timers[name] = stack.enter_context(_started(runner))
        rounds = [{name: turn(steps) for name, turn in timers.items()} for _ in range(turns)]
    return {name: [measured[name] for measured in rounds] for name in runners}


def one_by_one(runners: dict[str, Runner], turns: int, steps: int) -> dict[str, list[Turn]]:
    """Time the runners one after another, for a GPU that cannot hold them all. One that fails has no turns."""
    return {name: _alone(name, runner, turns, steps) for name, runner in runners.items()}


def _alone(name: str, runner: Runner, turns: int, steps: int) -> list[Turn]:
    """Time one runner, and halve its micro-batches for as long as it runs out of memory."""
    config = runner.start.config
    print(f"Running {name}, in micro-batches of {config.train.micro_batch_size}", flush=True)
    try:
        with _started(runner) as turn:
            return [turn(steps) for _ in range(turns)]
    except (EOFError, ConnectionError):  # The rank has printed its traceback.
        return []
    except MemoryError:
        print("It ran out of memory", flush=True)
    size = config.train.micro_batch_size // 2
    if not size:
        return []
    start = replace(runner.start, config=replace(config, train=replace(config.train, micro_batch_size=size)))
    return _alone(name, runner._replace(start=start), turns, steps)


def print_table(results: dict[str, list[Turn]], bases: list[str], base_is_ours: bool = True) -> None:
    """Print each runner's speed, and its ratio to each of `bases`.

    A ratio is the median of those within a turn: a base's speed over a peer's, or a layout's over the base's.
    """
    titles = [f"{base} is" if base_is_ours else f"against {base}" for base in bases]
    print(f"\n{'':24}{'tokens/s':>9}{'range':>20}{'peak MB':>9}", *titles, sep="  ")
    for name, turns in results.items():
        if not turns:
            print(f"{name:24}{'failed':>9}")
            continue
        speeds = [turn.tokens_per_s for turn in turns]
        cells = []
        for base, title in zip(bases, titles, strict=True):
            ratios = [turn.tokens_per_s / speed for turn, speed in zip(results[base], speeds, strict=False)]
            ratio = statistics.median(ratios or [float("nan")])
            if not base_is_ours:
                ratio = 1 / ratio
            cells.append(f"{ratio:.2f} ×".rjust(len(title)))
        spread = f"{min(speeds):,.0f} to {max(speeds):,.0f}"
        print(f"{name:24}{statistics.median(speeds):9,.0f}{spread:>20}{turns[-1].megabytes:9,.0f}", *cells, sep="  ")
