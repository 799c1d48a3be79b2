"""One rank's steps, in a process that has the mock driver."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._inductor import compile_fx

from shardwright.conf.schema import Config
from shardwright.launch.machine import check_kernels
from shardwright.parallel.world import World, join
from shardwright.plan.cluster import Cluster
from shardwright.plan.operators import evenly_loaded_experts, tensors_in
from shardwright.plugins import load_plugins
from shardwright.training.kernels_in_use import describe_kernels
from shardwright.training.random_samples import random_batch
from shardwright.training.trainer import Trainer
from shardwright.verify.mock.driver import Driver, describe_failure, is_refusal
from shardwright.verify.rehearsal.ledger import Ledger, compiling_for_the_mock, host_seconds
from shardwright.verify.rehearsal.result import Failed, Rehearsed
from shardwright.verify.rehearsal.timeline import launches_in, price_of


def rehearse_rank(config: Config, cluster: Cluster, rank: int) -> Rehearsed | Failed:
    os.environ.update(RANK=str(rank), LOCAL_RANK="0")
    try:
        Driver()  # which fails unless the mock has loaded
        check_kernels(config, on_gpus=True)
        with join(config.parallel, backend="fake") as world, evenly_loaded_experts(), compiling_for_the_mock():
            return _steps(world, config, cluster)
    except Exception as error:
        return Failed(describe_failure(error), is_refusal=is_refusal(error))


def _steps(world: World, config: Config, cluster: Cluster) -> Rehearsed:
    """Micro-batches are alike, so a step's price follows from steps with `few` and twice as many.

    Twice the pipeline size is the most that a schedule has in flight.
    """
    size, faults = config.train.micro_batch_size or 1, list[str]()
    count = config.train.global_batch_size // (size * world.data_size)
    few = count if count <= 2 * world.layout.pipeline else world.layout.pipeline
    lengths = [few] if few == count else [few, 2 * few]
    load_plugins(config.plugins)  # This may be a new process.
    trainer = Trainer(world, config, end_id=0)
    batch = random_batch(config, np.arange(count * size).reshape(count, size))
    trainer.optimizer.start(updates=0)
    built = torch.cuda.max_memory_allocated()

    def step(micro_batches: int) -> None:
        trainer.update(trainer.compute_gradients(1, trainer.inputs(batch)[:micro_batches]), 1e-4)

    with _finding_cpu_tensors(faults):
        step(few)
    graphs = _graphs()
    torch.cuda.reset_peak_memory_stats()  # without the buffers of the compiler's tuning
    ledgers = [Ledger(cluster) for _ in lengths]
    for ledger, length in zip(ledgers, lengths, strict=True):
        with ledger.recording():
            step(length)
        stalls = sorted(wait.place for wait in ledger.waits if wait.is_avoidable)
        faults += [f"the host waits for the GPU in every micro-batch, at {place}" for place in stalls]
    per_launch = host_seconds(lambda: step(lengths[-1])) / launches_in(ledgers[-1].entries)
    prices = [price_of(ledger.entries, per_launch) for ledger in ledgers]
    recompiles, peak = _graphs() - graphs, max(built, torch.cuda.max_memory_allocated())
    trainer.pipeline.forward(trainer.inputs(batch[:few]))  # an evaluation has graphs of its own

    return Rehearsed(
        torch=str(torch.__version__),
        kernels=describe_kernels(config, world.device),
        peak=peak,
        price=prices[0].extrapolated(prices[-1], (count - few) / few),
        graphs=graphs,
        recompiles=recompiles,
        faults=list(dict.fromkeys(faults)),
    )


@contextmanager
def _finding_cpu_tensors(faults: list[str]) -> Iterator[None]:
    """The compiler takes a block that computes on the CPU, and the host then does that work in every pass."""
    compile_graph = compile_fx.compile_fx

    def inspect(graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        for node in graph.graph.nodes:
            if any(tensor.is_cpu for tensor in tensors_in(node.meta.get("example_value"))):
                user = node if node.stack_trace else next(iter(node.users), node)  # an input has no line of its own
                lines = re.findall(r'File "(.*)", line (\d+).*\n\s*(.*)', user.stack_trace or "")
                place = "{}:{}: {}".format(*lines[-1]) if lines else user.name
                faults.append(f"a block has a tensor on the CPU, at {place}")
        return compile_graph(graph, *args, **kwargs)

    with patch.object(compile_fx, "compile_fx", inspect):
        yield


def _graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
