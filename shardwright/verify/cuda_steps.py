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
from shardwright.models.moe.router import Router
from shardwright.parallel.world import World
from shardwright.plugins import load_plugins
from shardwright.training.kernel_check import check_optional_kernels
from shardwright.training.kernels_in_use import describe_kernels
from shardwright.verify.parity import Step, take_steps


class CudaRank(NamedTuple):
    kernels: str
    steps: list[Step]
    router_logits: list[Tensor]  # `[tokens, experts]`, of each whole micro-batch in each MoE layer


def take_cuda_steps(world: World, config: Config) -> CudaRank:
    if world.device.type != "cuda":
        raise RuntimeError("this rank has no CUDA device")
    load_plugins(config.plugins)  # this is a new process
    check_optional_kernels(config, world.device)
    seen: list[Tensor] = []

    @torch.library.custom_op("shardwright::record_logits", mutates_args=())  # so that it stays in a compiled graph
    def record(logits: Tensor) -> Tensor:
        seen.append(logits.detach().cpu())
        return logits.clone()

    record.register_fake(torch.empty_like)
    with _choosing_experts_by(lambda logits: record(logits.detach())):
        steps = take_steps(world, config)
    return CudaRank(f"{describe_kernels(config, world.device)}; torch {torch.__version__}", steps, seen)


def take_reference_steps(world: World, config: Config, pickled_ranks: bytes) -> list[Step]:
    ranks: list[CudaRank] = pickle.loads(pickled_ranks)
    recorded = [logits for rank in ranks for logits in rank.router_logits]

    def nearest(logits: Tensor) -> Tensor:
        """Find the same layer and micro-batch by their values, whatever rank had them, and in whatever order."""
        return min(recorded, key=lambda other: torch.dist(other, logits).item())

    with _choosing_experts_by(nearest):
        return take_steps(world, config, followed=[*zip(*(rank.steps for rank in ranks), strict=True)])


def _choosing_experts_by(function: Callable[[Tensor], Tensor]) -> AbstractContextManager[object]:
    choose = Router.choose
    return patch.object(Router, "choose", lambda router, logits, is_real: choose(router, function(logits), is_real))
