"""Setting up torch.distributed: this rank's device and process groups, and the collectives that keep ranks in step."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from shardwright.conf.schema import ParallelConfig
from shardwright.errors import SharedError, SharedTransientError, UserError, is_transient
from shardwright.parallel.config import virtual_pipeline_size
from shardwright.parallel.cpu import run_megatron_on_cpu
from shardwright.parallel.host_groups import HostGroups, allow_many_open_files, make_host_groups
from shardwright.parallel.layers import is_expert
from shardwright.parallel.mcore import parallel_state
from shardwright.parallel.replicas import Replicas, make_replicas

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This rank's device, its position along each axis of the parallel layout, and its process groups.

    `replicas` are the data- and context-parallel ranks that train the same dense weights as this one, and
    `expert_replicas` those that train the same experts. `host_groups` are gloo groups for Python objects.
    """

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
    host_groups: HostGroups

    def replicas_of(self, tensor: torch.Tensor) -> Replicas:
        """Return the ranks that train the same values of a parameter as this one."""
        return self.expert_replicas if is_expert(tensor) else self.replicas

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0, which prints and writes the run folder."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, on every rank."""
        return gather(value, self.host_groups.control)

    def on_all_ranks(self, action: Callable[[], T], is_alike: bool = False) -> T:
        """Run `action` on every rank, and fail on all if it fails on one. See `on_all_ranks` below."""
        return on_all_ranks(action, self.host_groups.control, is_alike)


@contextmanager
def join(
    layout: ParallelConfig,
    rendezvous: str = "env://",
    timeout: int = 1800,
    backend: str | None = None,
    step_timeout: int | None = None,
) -> Iterator[World]:
    """Create all process groups from torchrun's environment variables, and destroy them on exit.

    The default backend is NCCL on a GPU and gloo on the CPU. The rendezvous and the exchange of Python objects time out
    after `timeout` seconds. The collectives of a step get `step_timeout` seconds if that is given, because pipeline
    stages compile one after another, which may take longer.
    """
    device = _set_up_device()
    rank = int(os.environ["RANK"])
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    step_timeout = step_timeout or timeout
    short_wait = timedelta(seconds=timeout)
    long_wait = timedelta(seconds=step_timeout)
    allow_many_open_files()
    has_peers = backend != "fake"  # A rehearsal runs a single rank alone, on PyTorch's fake backend.
    store: dist.Store = dist.HashStore()
    if has_peers:
        store, _, _ = next(dist.rendezvous(rendezvous, rank, layout.world_size, timeout=short_wait))
    dist.init_process_group(
        backend, store=dist.PrefixStore("ranks", store), timeout=long_wait, rank=rank, world_size=layout.world_size
    )
    host_groups = make_host_groups(short_wait) if has_peers else HostGroups()
    store.set_timeout(long_wait)  # NCCL's groups meet through the store at their first use.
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
        replicas=make_replicas(layout, of_experts=False, timeout=step_timeout),
        expert_replicas=make_replicas(layout, of_experts=True, timeout=step_timeout),
        host_groups=host_groups,
    )
    # A failure skips this barrier, because the other ranks may be inside another collective.
    dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def _set_up_device() -> torch.device:
    """Select this rank's GPU, or prepare megatron-core for the CPU."""
    if not torch.cuda.is_available():
        run_megatron_on_cpu()
        return torch.device("cpu")
    # Slurm may show each task only its own GPU.
    index = int(os.environ.get("LOCAL_RANK", "0")) if torch.cuda.device_count() > 1 else 0
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device


def make_groups(layout: ParallelConfig, timeout: int = 1800) -> None:
    """Make megatron-core's process groups from the default group."""
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=virtual_pipeline_size(layout),
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=1,  # Tensor ranks split an MoE layer's tokens, not its experts' widths.
        create_gloo_process_groups=False,
        distributed_timeout_minutes=timeout / 60,
    )


def gather(value: T, group: dist.ProcessGroup | None) -> list[T]:
    """All-gather a Python object: return every rank's `value`, on every rank."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


def all_reduce_max(values: Sequence[float], device: torch.device) -> list[float]:
    """Return the maximum of each value over all ranks."""
    if dist.get_world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


class _Failure(NamedTuple):
    message: str
    is_transient: bool


def on_all_ranks(action: Callable[[], T], group: dist.ProcessGroup | None, is_alike: bool = False) -> T:
    """Run `action` on every rank. If it raises a `UserError` or an `OSError` on any rank, raise an error on all.

    Pass `is_alike` if the action should have the same outcome on every rank. A failure on only some ranks is then
    the fault of their nodes, such as a missing mount, and is raised as transient so that the job may be tried again.
    """
    failure = None
    try:
        result = action()
    except (UserError, OSError) as error:
        failure = _Failure(str(error), is_transient(error))
    outcomes = gather(failure, group)
    failures = [outcome for outcome in outcomes if outcome is not None]
    if not failures:
        return result
    first = failures[0]
    if is_alike and len(failures) < len(outcomes):
        raise SharedTransientError(f"on rank {outcomes.index(first)}, {first.message}")
    raise SharedTransientError(first.message) if first.is_transient else SharedError(first.message)
