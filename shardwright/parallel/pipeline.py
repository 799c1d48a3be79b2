"""Forward and backward passes through megatron-core's pipeline schedules, and the reduction of their gradients."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.data.batch import IGNORED, Batch
from shardwright.kernels.table import kernel_options_of
from shardwright.parallel import mcore
from shardwright.parallel.ddp import DDP
from shardwright.parallel.exact_sums import finish_exact_sum
from shardwright.parallel.fp8_weights import Fp8Weights
from shardwright.parallel.fsdp import FullySharded
from shardwright.parallel.groups import context_group, local_chunk, pipeline_group, tensor_group
from shardwright.parallel.parameter_all_gather import ParameterAllGather
from shardwright.parallel.placement import info_of, placed_tensors
from shardwright.parallel.randomness import seed_generator
from shardwright.parallel.replicas import ParameterSlice, unsharded
from shardwright.parallel.stage import Stage
from shardwright.parallel.world import World


class Pipeline:
    """This rank's stages, each wrapped for data parallelism. There are several if the pipeline is interleaved."""

    def __init__(self, world: World, stages: Sequence[Stage]) -> None:
        self.world = world
        self.stages = stages
        self.config = stages[0].config
        is_fsdp = world.layout.shard == "full"
        self.wrapped: list[Any] = [FullySharded(stage, world) if is_fsdp else DDP(stage, world) for stage in stages]
        self.parameter_all_gather = ParameterAllGather([] if is_fsdp else self.wrapped)
        # FSDP has a whole weight only while it is in use, and keeping its cast would take that memory again.
        self._fp8_weights = Fp8Weights([] if is_fsdp else stages, kernel_options_of(self.config).compile)

        trained = [part for wrapper in self.wrapped for part in wrapper.slices() if part.gradient is not None]
        self._exact_sums = [part.exact for part in trained if part.exact is not None]
        self._replicated_gradients = [part.gradient for part in trained if info_of(part.parameter).is_computed_alike]
        # megatron-core's schedules find these two in the config.
        no_sync = [wrapper.no_sync for wrapper in self.wrapped]
        self.config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        self.config.finalize_model_grads_func = mcore.finalize_model_grads

    def named_slices(self) -> Iterator[tuple[str, ParameterSlice]]:
        """Yield the slice that this rank owns of each tensor of its stages, with the tensor's name."""
        sharded = {part.parameter: part for wrapper in self.wrapped for part in wrapper.slices()}
        for stage in self.stages:
            for name, tensor in placed_tensors(stage):
                yield name, sharded.get(tensor) or unsharded(tensor, self.world.replicas_of(tensor))

    def count_labels(self, batch: Batch[Tensor]) -> Tensor:
        """Return the number of counted labels in this context rank's slice of each micro-batch."""
        labels = local_chunk(batch.labels.transpose(0, 1), context_group(self.config))
        return (labels != IGNORED).sum((0, 2), dtype=torch.int)

    def run(
        self,
        batch: Batch[Tensor],
        options: Sequence[object],
        training_step: tuple[int, int] | None = None,
        loss_factor: Tensor | float = 1.0,
    ) -> list[Tensor]:
        """Run this data rank's micro-batches, each with its own of `options`.

        The last stage returns its output for each micro-batch, and the others return an empty list.

        `training_step` is the run's seed and the step's number. With it, the passes run in training mode, and each
        output times `loss_factor` is a loss whose gradient is added to the buffers. megatron-core then reduces the
        buffers over data-parallel ranks, and divides them by the number of labels in the global batch.
        """
        is_training = training_step is not None
        micro_batches, _, micro_batch_size = batch.tokens.shape
        label_counts = self.count_labels(batch)

        def forward_step(numbers: Iterator[int], wrapper: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            number = next(numbers)
            if training_step is not None:
                global_number = number * self.world.data_size + self.world.data_rank
                pass_id = *training_step, global_number, self.world.context_rank, wrapper.module.index
                seed_generator(self.config, self.world.device, *pass_id)

            def loss_func(output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
                return output * loss_factor if is_training else output, label_counts[number], output.detach()

            wrapper.before_forward()
            output = wrapper.module(batch[number], options[number])
            return wrapper.after_forward(output), loss_func

        for stage in self.stages:
            if stage.training != is_training:
                stage.train(is_training)
        self.parameter_all_gather.begin()
        self._fp8_weights.begin()
        # With multithreading, a GPU's backward pass would run, and be compiled, in a thread that the watchdog misses.
        with torch.set_grad_enabled(is_training), torch.autograd.set_multithreading_enabled(False):
            outputs = mcore.get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(range(micro_batches)) for _ in self.wrapped],
                model=self.wrapped,
                num_microbatches=micro_batches,
                seq_length=self.stages[0].exchanged_length(batch[0]),
                micro_batch_size=micro_batch_size,
                forward_only=not is_training,
            )
        self._fp8_weights.finish()
        self.parameter_all_gather.finish()
        return outputs

    def zero_gradients(self) -> None:
        for wrapper in self.wrapped:
            wrapper.zero_grad_buffer()

    def finish_gradients(self, loss_scale: float) -> None:
        """Do what megatron-core leaves undone, so that the buffers hold the gradient of the step's loss in fp32."""
        self._sum_over_stages()
        if loss_scale != 1:
            factor = torch.full((), 1 / loss_scale, dtype=torch.float32, device=self.world.device)
            for wrapper in self.wrapped:
                wrapper.scale_gradients(factor)
        for exact_sum in self._exact_sums:
            finish_exact_sum(exact_sum)
        self._broadcast_replicated_gradients()

    def _sum_over_stages(self) -> None:
        """All-reduce the gradients of the parameters that every stage has a copy of."""
        group = pipeline_group(self.config)
        if group is None:
            return
        for copies in zip(*(stage.on_every_stage for stage in self.stages), strict=True):
            if copies[0].requires_grad:
                gradients = [copy.main_grad for copy in copies]
                total = torch.stack(gradients).sum(0)
                dist.all_reduce(total, group=group)
                for gradient in gradients:
                    gradient.copy_(total)

    def _broadcast_replicated_gradients(self) -> None:
        """Give all tensor ranks the first one's gradients of the parameters for which each computes the whole gradient.

        Each rank autotunes its own kernels, so their results may round differently, and the copies would drift apart.
        """
        sizes = [len(gradient) for gradient in self._replicated_gradients]
        if sum(sizes):
            flat = torch.cat(self._replicated_gradients)
            dist.broadcast(flat, group=tensor_group(self.config), group_src=0)
            torch._foreach_copy_(self._replicated_gradients, flat.split(sizes))
