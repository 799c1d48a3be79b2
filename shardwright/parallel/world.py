"""This process as one rank among others: its device, its place in the layout, and agreeing with the rest."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright.conf.schema import ParallelConfig
from shardwright.errors import SharedError, SharedTransientError, UserError, is_transient
from shardwright.parallel.cpu import run_megatron_on_cpu
from shardwright.parallel.host_groups import allow_many_open_files, connected, host_group
from shardwright.parallel.layers import is_expert
from shardwright.parallel.mcore import parallel_state
from shardwright.parallel.replicas import Replicas, make_replicas

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    layout: ParallelConfig
    device: torch.device
    rank: int
    tensor_rank: int
    context_rank: int
    pipeline_rank: int
    data_rank: int
    data_size: int
    replicas: Replicas
    expert_replicas: Replicas

    def replicas_of(self, tensor: torch.Tensor) -> Replicas:
        return self.expert_replicas if is_expert(tensor) else self.replicas

    @property
    def is_leader(self) -> bool:
        """Whether this rank prints and keeps the run folder."""
        return self.rank == 0


@contextmanager
def join(
    layout: ParallelConfig,
    rendezvous: str = "env://",
    timeout: int = 1800,
    backend: str | None = None,
    step_timeout: int | None = None,
) -> Iterator[World]:
    """Join the other ranks as torchrun's variables say, on a GPU over NCCL or on the CPU over gloo.

    A rank waits for others at most `timeout` seconds. Within a step, where pipeline stages compile one after
    another, it waits `step_timeout` seconds if that is given.
    """
    if torch.cuda.is_available():
        # Slurm may show each task only its own GPU.
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) if torch.cuda.device_count() > 1 else 0)
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        run_megatron_on_cpu()
    rank = int(os.environ["RANK"])
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    step_timeout = step_timeout or timeout
    short, long = timedelta(seconds=timeout), timedelta(seconds=step_timeout)
    allow_many_open_files()
    is_real = backend != "fake"  # a rehearsal's rank has no peers
    store: dist.Store = dist.HashStore()
    if is_real:
        store, _, _ = next(dist.rendezvous(rendezvous, rank, layout.world_size, timeout=short))
    dist.init_process_group(
        backend, store=dist.PrefixStore("ranks", store), timeout=long, rank=rank, world_size=layout.world_size
    )
    with connected(short) if is_real else nullcontext():
        store.set_timeout(long)  # NCCL's groups meet through it at their first use
        make_groups(layout, step_timeout)
        yield World(
            layout,
            device,
            rank,
            tensor_rank=parallel_state.get_tensor_model_parallel_rank(),
            context_rank=parallel_state.get_context_parallel_rank(),
            pipeline_rank=parallel_state.get_pipeline_model_parallel_rank(),
            data_rank=parallel_state.get_data_parallel_rank(),
            data_size=parallel_state.get_data_parallel_world_size(),
            replicas=make_replicas(layout, False, step_timeout),
            expert_replicas=make_replicas(layout, True, step_timeout),
        )
        # Not after a failure: the other ranks may be inside a collective, and this would wait for them.
        dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def make_groups(layout: ParallelConfig, timeout: int = 1800) -> None:
    """megatron-core's, from the default process group."""
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=virtual_size(layout),
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=1,  # tensor ranks share out an MoE layer's tokens, not its experts' widths
        create_gloo_process_groups=False,
        distributed_timeout_minutes=timeout / 60,
    )


def virtual_size(layout: ParallelConfig) -> int | None:
    """megatron-core spells "not interleaved" as None."""
    return layout.virtual_pipeline if layout.virtual_pipeline > 1 else None


def gather(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's `value`, on every rank."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group or host_group("control"))
    return values


def largest(values: Sequence[float], device: torch.device) -> list[float]:
    """The largest of each value over all ranks."""
    if dist.get_world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def on_all_ranks(action: Callable[[], T], group: dist.ProcessGroup | None = None, is_alike: bool = False) -> T:
    """Run `action` on every rank. If a mistake or the file system stops it on one, it fails on all.

    If the action `is_alike` on all ranks, then a failure on only some of them is the fault of their nodes.
    """
    failure = None
    try:
        result = action()
    except (UserError, OSError) as error:
        failure = str(error), is_transient(error)
    outcomes = gather(failure, group)
    if failures := [outcome for outcome in outcomes if outcome is not None]:
        message, may_pass = failures[0]
        if is_alike and len(failures) < len(outcomes):
            raise SharedTransientError(f"on rank {outcomes.index(failures[0])}, {message}")
        raise SharedTransientError(message) if may_pass else SharedError(message)
    return result
