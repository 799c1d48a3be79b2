"""`parallel.shard=optimizer` (ZeRO-1): whole weights and gradients, in megatron-core's flat buffers."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardwright.kernels.table import kernel_options_of
from shardwright.parallel import mcore
from shardwright.parallel.gradients import addend, give_buffer
from shardwright.parallel.replicas import Slice, slice_of
from shardwright.parallel.stage import Stage
from shardwright.parallel.world import World


class DDP(mcore.DistributedDataParallel):
    """megatron-core's wrapper, which would refuse a parameter that autograd brings no gradient for."""

    def __init__(self, stage: Stage, world: World) -> None:
        settings = mcore.DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True, overlap_grad_reduce=len(world.replicas.ranks) > 1
        )
        # Only the first stage's reduction is on the critical path, so only it is cut into buckets.
        super().__init__(stage.config, settings, stage, disable_bucketing=not stage.pre_process)
        self.world = world
        for buffer in self.buffers + self.expert_parallel_buffers if kernel_options_of(stage.config).exact else ():
            _widen(buffer)
        for buckets in self.bucket_groups + self.expert_parallel_bucket_groups:
            if len(world.replicas_of(next(iter(buckets.params))).ranks) == 1:
                # Without replicas, the collectives would still copy all gradients.
                buckets.start_grad_sync = buckets.finish_grad_sync = lambda *_, **__: None

    def slices(self) -> Iterator[Slice]:
        """Of the parameters that are trained."""
        for bucket in (each for buffer in self.buffers + self.expert_parallel_buffers for each in buffer.buckets):
            for parameter in bucket.params_list:  # in the same order on every rank
                replicas = self.world.replicas_of(parameter)
                offset = parameter.main_grad.storage_offset() - bucket.grad_data.storage_offset()
                weights, gradients = (
                    flat.chunk(replicas.shard.size())[replicas.shard.rank()]
                    for flat in (bucket.param_data, bucket.grad_data)
                )
                yield slice_of(parameter, replicas, offset, weights, gradients)

    def forward(self, *inputs: Any) -> Any:
        for weight in self.params_with_grad:
            give_buffer(weight, weight.main_grad)
        return super().forward(*inputs)

    def _make_backward_post_hook(self, parameter: Any) -> Callable[..., None]:
        def hook(*_: Any) -> None:  # autograd calls it after the parameter's last use, also with None
            if parameter.grad is not None:
                parameter.main_grad.add_(addend(parameter.main_grad, parameter.grad))
            parameter.grad = None
            if self.ddp_config.overlap_grad_reduce:
                self.param_to_bucket_group[parameter].register_grad_ready(parameter, self.force_all_reduce)

        return hook


def _widen(buffer: Any) -> None:
    """Give it gradients in fp64, for which megatron-core has no setting."""
    wide = buffer.grad_data = torch.zeros_like(buffer.grad_data, dtype=torch.float64)

    def moved(view: torch.Tensor) -> torch.Tensor:
        return wide[view.storage_offset() :][: view.numel()].view(view.shape)

    for bucket in buffer.buckets:
        bucket.grad_data = moved(bucket.grad_data)
        for parameter in bucket.params:
            parameter.main_grad = moved(parameter.main_grad)
