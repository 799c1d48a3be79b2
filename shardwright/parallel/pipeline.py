"""Forward and backward passes through megatron-core's schedules and gradient buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.data.batch import IGNORED, Batch
from shardwright.parallel import mcore
from shardwright.parallel.ddp import DDP
from shardwright.parallel.fsdp import FullySharded
from shardwright.parallel.gradients import narrow
from shardwright.parallel.groups import context_group, own_part, pipeline_group, tensor_group
from shardwright.parallel.parameter_all_gather import ParameterAllGather
from shardwright.parallel.randomness import sample_keys, seed_generator
from shardwright.parallel.stage import Stage
from shardwright.parallel.world import World


class Pipeline:
    """This rank's stages: one, or several when the pipeline is interleaved."""

    def __init__(self, world: World, stages: Sequence[Stage], has_dropout: bool) -> None:
        self.world, self.stages, self.config = world, stages, stages[0].config
        self._has_dropout = has_dropout
        is_full = world.layout.shard == "full"
        self.wrapped: list[Any] = [(FullySharded if is_full else DDP)(stage, world) for stage in stages]
        self.parameter_all_gather = ParameterAllGather([] if is_full else self.wrapped)
        slices = [each for stage in self.wrapped for each in stage.slices() if each.gradient is not None]
        self._exact = [each.exact for each in slices if each.exact is not None]
        self._alike = [each.gradient for each in slices if getattr(each.parameter, "computed_alike", False)]
        pauses = [stage.no_sync for stage in self.wrapped]
        self.config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        self.config.finalize_model_grads_func = mcore.finalize_model_grads

    def forward_backward(
        self, batch: Batch[Tensor], seed: tuple[int, int], scale: float, counted_share: Tensor | float
    ) -> Tensor:
        """Leave the gradient of the global batch's mean loss in the buffers.

        `batch` has this data rank's micro-batches. Returns this rank's share
        of (sum of losses, counted tokens), on the device: the sum over all ranks counts each token once.
        The backward pass runs on gradients `scale` times as large, for the range of fp16 or of exact sums.
        """
        for stage in self.wrapped:
            stage.zero_grad_buffer()
        # On a GPU the backward pass would run, and be compiled, in a thread that the watchdog does not see.
        with torch.autograd.set_multithreading_enabled(False):
            totals = self._totals(self._run(batch, seed, scale, counted_share))
        self._sum_over_stages()
        if scale != 1:
            for stage in self.wrapped:
                stage.scale_gradients(totals.new_full((), 1 / scale, dtype=torch.float32))
        for total in self._exact:
            narrow(total)
        self._take_the_first_tensor_ranks()
        return totals

    def _take_the_first_tensor_ranks(self) -> None:
        """Gradients that every tensor rank has computed whole. Each tunes its own kernels, so they may round apart."""
        if sum(sizes := [len(gradient) for gradient in self._alike]):
            dist.broadcast(flat := torch.cat(self._alike), group=tensor_group(self.config), group_src=0)
            torch._foreach_copy_(self._alike, flat.split(sizes))

    def _sum_over_stages(self) -> None:
        if group := pipeline_group(self.config):
            for copies in zip(*(stage.on_every_stage for stage in self.stages), strict=True):
                if not copies[0].requires_grad:
                    continue
                gradients = [copy.main_grad for copy in copies]
                total = torch.stack(gradients).sum(0)
                dist.all_reduce(total, group=group)
                for gradient in gradients:
                    gradient.copy_(total)

    @torch.no_grad()
    def forward(self, batch: Batch[Tensor]) -> Tensor:
        """The same totals, without dropout or gradients."""
        return self._totals(self._run(batch, None, 1.0, 1.0))

    @torch.no_grad()
    def read(self, batch: Batch[Tensor], reader: Callable[[Any], Tensor], gauge: object = None) -> Tensor:
        """This rank's share of the two numbers that `reader` gives for each sample, as `[micro-batches, batch, 2]`."""
        reports, (count, _, size) = self._run(batch, None, 1.0, 1.0, reader, gauge), batch.tokens.shape
        if reports:
            return torch.stack(reports)
        return torch.zeros(count, size, 2, dtype=torch.float64, device=self.world.device)

    def _totals(self, reports: list[Tensor]) -> Tensor:
        return torch.stack(reports).sum(0) if reports else torch.zeros(2, dtype=torch.float64, device=self.world.device)

    def _run(
        self,
        batch: Batch[Tensor],
        seed: tuple[int, int] | None,
        scale: float,
        counted_share: Tensor | float,
        *reading: object,
    ) -> list[Tensor]:
        """What the last stage reports of each micro-batch, on the first of its tensor ranks."""
        world = self.world
        count, _, micro_batch_size = batch.tokens.shape
        context, keys = context_group(self.config), None
        if seed is not None and self._has_dropout:
            samples = torch.arange(count * world.data_size * micro_batch_size, device=world.device)
            keys = sample_keys(*seed, samples.view(count, world.data_size, -1)[:, world.data_rank])

        def forward_step(numbers: Any, stage: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            number = next(numbers)
            if seed is not None:
                place = number * world.data_size + world.data_rank, world.context_rank, stage.module.index
                seed_generator(self.config, world.device, *seed, *place)

            def report(loss: Tensor) -> tuple[Tensor, Tensor, Tensor]:
                counted = (own_part(batch.labels[number], context) != IGNORED).sum(dtype=torch.int)
                if reading:
                    return loss.sum(), counted, loss
                return loss * scale, counted, torch.stack([loss.detach().double(), counted.double()])

            return stage(batch[number], scale, counted_share, None if keys is None else keys[number], *reading), report

        for stage in self.stages:
            if stage.training != (seed is not None):
                stage.train(seed is not None)
        self.parameter_all_gather.begin()
        reports = mcore.get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(range(count)) for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=count,
            seq_length=self.stages[0].exchanged_length(batch[0]),
            micro_batch_size=micro_batch_size,
            forward_only=seed is None,
        )
        self.parameter_all_gather.finish()
        return reports if world.tensor_rank == 0 else []
