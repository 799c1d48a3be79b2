"""The two sides of `verify --cuda`: a rank's steps on a GPU, and those of the fp32 process that follows it.

Rounding to 16 bits decides a near tie between two experts at random, and one token that goes elsewhere changes the
gradients by more than all rounding together. So the reference chooses experts from the router logits that the GPU had.
It still makes the choice itself, and weighs the experts by its own logits.
"""

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from shardwright.conf.schema import Config
from shardwright.models.ffn.moe.router import Router
from shardwright.parallel.world import World
from shardwright.plugins import load_plugins
from shardwright.training.kernel_check import check_optional_kernels
from shardwright.training.kernels_in_use import describe_kernels
from shardwright.verify.parity import StepRecord, take_steps


class CudaRank(NamedTuple):
    """What one GPU rank has recorded."""

    kernels: str  # This describes the kernels in use.
    steps: list[StepRecord]
    router_logits: list[Tensor]  # There is a `[tokens, experts]` tensor for each whole micro-batch in each MoE layer.


def take_cuda_steps(world: World, config: Config) -> CudaRank:
    """Take the steps on this rank's GPU, and record the logits from which its routers choose."""
    if world.device.type != "cuda":
        raise RuntimeError("this rank has no CUDA device")
    load_plugins(config.plugins)  # This is a new process.
    check_optional_kernels(config, world.device)
    router_logits: list[Tensor] = []

    # As a custom operator, this stays in a compiled graph.
    @torch.library.custom_op("shardwright::record_logits", mutates_args=())
    def record(logits: Tensor) -> Tensor:
        router_logits.append(logits.detach().cpu())
        return logits.clone()

    record.register_fake(torch.empty_like)
    with _choosing_experts_by(lambda logits: record(logits.detach())):
        steps = take_steps(world, config)
    return CudaRank(f"{describe_kernels(config, world.device)}; torch {torch.__version__}", steps, router_logits)


def take_reference_steps(world: World, config: Config, pickled_ranks: bytes) -> list[StepRecord]:
    """Take the steps in one process, with the expert choices and the updates of the GPU ranks."""
    ranks: list[CudaRank] = pickle.loads(pickled_ranks)
    recorded = [logits for rank in ranks for logits in rank.router_logits]

    def nearest(logits: Tensor) -> Tensor:
        """Find the same layer and micro-batch by their values, whatever rank had them, and in whatever order."""
        return min(recorded, key=lambda candidate: torch.dist(candidate, logits).item())

    records_by_step = list(zip(*(rank.steps for rank in ranks), strict=True))
    with _choosing_experts_by(nearest):
        return take_steps(world, config, followed=records_by_step)


def _choosing_experts_by(function: Callable[[Tensor], Tensor]) -> AbstractContextManager[object]:
    """Return a context in which every router chooses its experts from `function` of its logits."""
    choose = Router.choose
    return patch.object(Router, "choose", lambda router, logits, is_real: choose(router, function(logits), is_real))
