"""`parallel.shard=optimizer` (ZeRO-1): whole weights and gradients, in megatron-core's flat buffers."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardwright.kernels.table import kernel_options_of
from shardwright.parallel import mcore
from shardwright.parallel.exact_sums import addend
from shardwright.parallel.gradients import give_buffer
from shardwright.parallel.groups import local_chunk
from shardwright.parallel.replicas import ParameterSlice, slice_of
from shardwright.parallel.stage import Stage
from shardwright.parallel.world import World


def bucket_size_of(data_size: int, is_first_stage: bool) -> int | None:
    """Return the number of elements after which a stage's gradient bucket ends, or None for no limit.

    Only the first stage's reduction is on the critical path, so only it is cut into buckets. Their size grows with the
    ranks, as megatron-core's default does, so that the messages of a ring stay large.
    """
    return max(40_000_000, 1_000_000 * data_size) if is_first_stage else None


def ddp_settings(replicas: int, bucket_size: int | None) -> dict[str, Any]:
    """Return the arguments of megatron-core's wrapper that decide its buckets. The planner uses them too."""
    ddp_config = mcore.DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=replicas > 1,
        bucket_size=bucket_size,
    )
    return {"ddp_config": ddp_config, "disable_bucketing": bucket_size is None}


def offset_in_bucket(parameter: Any, bucket: Any) -> int:
    """Return the element at which a parameter starts in one of megatron-core's buckets."""
    return parameter.main_grad.storage_offset() - bucket.grad_data.storage_offset()


class DDP(mcore.DistributedDataParallel):
    """megatron-core's data-parallel wrapper, adapted to layers that add their gradients to its buffers themselves.

    The original would refuse a parameter for which autograd brings no gradient.
    """

    def __init__(self, stage: Stage, world: World) -> None:
        settings = ddp_settings(len(world.replicas.ranks), bucket_size_of(world.data_size, stage.pre_process))
        super().__init__(stage.config, module=stage, **settings)
        self.world = world
        if kernel_options_of(stage.config).exact:
            for buffer in self.flat_buffers():
                _use_fp64_gradients(buffer)
        for bucket_group in self.bucket_groups + self.expert_parallel_bucket_groups:
            replicas = world.replicas_of(next(iter(bucket_group.params)))
            if len(replicas.ranks) == 1:
                # The collectives of a single rank would still copy all gradients.
                bucket_group.start_grad_sync = bucket_group.finish_grad_sync = lambda *_, **__: None

    def flat_buffers(self) -> list[Any]:
        """Return megatron-core's buffers of weights and gradients: the dense ones, and then the experts'."""
        return self.buffers + self.expert_parallel_buffers

    def slices(self) -> Iterator[ParameterSlice]:
        """Yield this rank's slice of every trainable parameter, in the same order on every rank."""
        for buffer in self.flat_buffers():
            for bucket in buffer.buckets:
                for parameter in bucket.params_list:
                    replicas = self.world.replicas_of(parameter)
                    offset = offset_in_bucket(parameter, bucket)
                    weights = local_chunk(bucket.param_data, replicas.shard_group)
                    gradients = local_chunk(bucket.grad_data, replicas.shard_group)
                    yield slice_of(parameter, replicas, offset, weights, gradients)

    def before_forward(self) -> None:
        """Give each weight the buffer into which this micro-batch's backward pass adds its gradient."""
        for weight in self.params_with_grad:
            give_buffer(weight, weight.main_grad)

    def after_forward(self, output: torch.Tensor) -> torch.Tensor:
        return output

    def _make_backward_post_hook(self, parameter: Any) -> Callable[..., None]:
        """Return the hook that autograd calls after the parameter's last use, even if its gradient is None."""

        def hook(*_: Any) -> None:
            if parameter.grad is not None:
                parameter.main_grad.add_(addend(parameter.main_grad, parameter.grad))
            parameter.grad = None
            if self.ddp_config.overlap_grad_reduce:
                self.param_to_bucket_group[parameter].register_grad_ready(parameter, self.force_all_reduce)

        return hook


def _use_fp64_gradients(buffer: Any) -> None:
    """Replace the gradients of one of megatron-core's buffers by fp64 ones. It has no setting for that."""
    buffer.grad_data = torch.zeros_like(buffer.grad_data, dtype=torch.float64)

    def fp64_view(fp32_view: torch.Tensor) -> torch.Tensor:
        return buffer.grad_data[fp32_view.storage_offset() :][: fp32_view.numel()].view(fp32_view.shape)

    for bucket in buffer.buckets:
        bucket.grad_data = fp64_view(bucket.grad_data)
        for parameter in bucket.params:
            parameter.main_grad = fp64_view(parameter.main_grad)
