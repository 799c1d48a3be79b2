"""One rank's steps, in a process that has the mock driver."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._inductor import compile_fx

from shardwright.conf.schema import Config
from shardwright.launch.machine import check_kernels
from shardwright.parallel.world import World, join
from shardwright.plan.cluster import Cluster
from shardwright.plan.operators import evenly_loaded_experts, tensors_in
from shardwright.plan.stages import Sizes
from shardwright.plugins import load_plugins
from shardwright.training.kernels_in_use import describe_kernels
from shardwright.training.random_samples import random_batch
from shardwright.training.trainer import Trainer
from shardwright.verify.mock.driver import Driver
from shardwright.verify.mock.failures import describe_failure, is_refusal
from shardwright.verify.rehearsal.ledger import Ledger, compiling_for_the_mock, host_seconds
from shardwright.verify.rehearsal.result import Failed, Rehearsed
from shardwright.verify.rehearsal.timeline import launches_in, price_of


def rehearse_rank(config: Config, cluster: Cluster, rank: int) -> Rehearsed | Failed:
    """Run one rank's steps on the mock GPU, with collectives that send nothing."""
    os.environ.update(RANK=str(rank), LOCAL_RANK="0")
    try:
        Driver()  # This fails unless the mock has loaded.
        check_kernels(config, on_gpus=True)
        with (
            join(config.parallel, backend="fake") as world,
            evenly_loaded_experts(),
            _skipping_empty_sends(),
            compiling_for_the_mock(),
        ):
            return _run_steps(world, config, cluster)
    except Exception as error:
        return Failed(describe_failure(error), is_refusal=is_refusal(error))


def _skipping_empty_sends() -> AbstractContextManager[object]:
    """Skip an all-to-all in which this rank only receives, as with Muon. torch 2.13's fake backend refuses those."""
    all_to_all = dist.all_to_all_single

    def unless_empty(received: torch.Tensor, sent: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return all_to_all(received, sent, *args, **kwargs) if sent.numel() or kwargs.get("async_op") else None

    return patch.object(dist, "all_to_all_single", unless_empty)


def _run_steps(world: World, config: Config, cluster: Cluster) -> Rehearsed:
    """Compile and price a step, and then evaluate.

    Micro-batches are alike, so the price of a long step follows from a short step and one of twice its length. Twice
    the pipeline size is the most micro-batches that a schedule has in flight.
    """
    load_plugins(config.plugins)  # This may be a new process.
    sizes = Sizes(config)
    count = sizes.micro_batches
    pipeline = world.layout.pipeline
    lengths = [count] if count <= 2 * pipeline else [pipeline, 2 * pipeline]
    short = lengths[0]
    trainer = Trainer(world, config, end_id=0)
    batch = random_batch(config, np.arange(count * sizes.batch).reshape(count, sizes.batch))
    trainer.optimizer.start(updates=0)
    peak_while_building = torch.cuda.max_memory_allocated()

    def step(micro_batches: int) -> None:
        trainer.update(trainer.compute_gradients(1, trainer.inputs(batch)[:micro_batches]), 1e-4)

    with _finding_cpu_tensors() as faults:
        step(short)
    graphs = _compiled_graphs()
    torch.cuda.reset_peak_memory_stats()  # This leaves out the buffers of the compiler's tuning.

    ledgers = [Ledger(cluster) for _ in lengths]
    for ledger, length in zip(ledgers, lengths, strict=True):
        with ledger.recording():
            step(length)
        stalls = sorted(wait.place for wait in ledger.waits if wait.is_avoidable)
        faults += [f"the host waits for the GPU in every micro-batch, at {place}" for place in stalls]
    host_per_launch = host_seconds(lambda: step(lengths[-1])) / launches_in(ledgers[-1].entries)
    prices = [price_of(ledger.entries, host_per_launch) for ledger in ledgers]
    recompiles = _compiled_graphs() - graphs
    peak = max(peak_while_building, torch.cuda.max_memory_allocated())
    trainer.evaluate([batch[:short]])  # An evaluation has graphs of its own, which may crash.

    return Rehearsed(
        torch=str(torch.__version__),
        kernels=describe_kernels(config, world.device),
        peak=peak,
        price=prices[0].extrapolated(prices[-1], (count - short) / short),
        graphs=graphs,
        recompiles=recompiles,
        faults=list(dict.fromkeys(faults)),
    )


@contextmanager
def _finding_cpu_tensors() -> Iterator[list[str]]:
    """Yield a list that gets a message for each CPU tensor in a graph that is compiled meanwhile.

    The compiler accepts a block that computes on the CPU, and the host then does that work in every pass.
    """
    faults: list[str] = []
    compile_graph = compile_fx.compile_fx

    def inspect_and_compile(graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        for node in graph.graph.nodes:
            is_flag = "is_unwritten" in node.name  # FSDP's flags are meant for the host. See parallel/gradients.py.
            if not is_flag and any(tensor.is_cpu for tensor in tensors_in(node.meta.get("example_value"))):
                faults.append(f"a block has a tensor on the CPU, at {_source_line(node)}")
        return compile_graph(graph, *args, **kwargs)

    with patch.object(compile_fx, "compile_fx", inspect_and_compile):
        yield faults


def _source_line(node: torch.fx.Node) -> str:
    if not node.stack_trace:  # An input has no line of its own, so its first use stands for it.
        node = next(iter(node.users), node)
    frames = re.findall(r'File "(.*)", line (\d+).*\n\s*(.*)', node.stack_trace or "")
    if not frames:
        return node.name
    file, number, code = frames[-1]
    return f"{file}:{number}: {code}"


def _compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
