"""Forward and backward passes through megatron-core's schedules and gradient buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.conf.schema import ModelConfig
from shardwright.parallel import mcore
from shardwright.parallel.placement import place_as_copy
from shardwright.parallel.randomness import seed_forward
from shardwright.parallel.world import World, virtual_size

IGNORED = -1  # a label that is not counted


def megatron_config(world: World, model: ModelConfig, dtype: torch.dtype) -> mcore.TransformerConfig:
    """What megatron-core's layers, schedules and gradient buffers read."""
    layout = world.layout
    return mcore.TransformerConfig(
        # It would refuse layers that do not divide evenly, and reads this for nothing else that we use.
        num_layers=layout.pipeline * layout.virtual_pipeline,
        hidden_size=model.hidden_size,
        num_attention_heads=model.num_attention_heads,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.sequence,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=virtual_size(layout),
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        # Gradients are summed over all counted tokens, and divided once by their global number.
        calculate_per_token_loss=True,
        # The batched form waits for the device after every exchange.
        batch_p2p_comm=False,
        overlap_p2p_comm=layout.virtual_pipeline > 1,
    )


class Stage(nn.Module):
    """What megatron-core asks of the part of a model that a rank runs.

    A subclass is called with tokens and labels, both `[seq, batch]`. The last stage returns the sum of its
    tokens' losses, and the others return hidden states.
    """

    model_type = mcore.ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, config: mcore.ModelParallelConfig, index: int, count: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        self.pre_process, self.post_process = index == 0, index == count - 1
        self.received: Tensor | None = None
        self._tied: list[Tensor] = []  # in a list, or the module would register it under a second name

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        (self.received,) = tensors

    def tie_across_stages(self, weight: Tensor, name: str) -> None:
        """Make `weight`, on the first and the last stage, one parameter `name` with summed gradients."""
        self.share_embeddings_and_output_weights = True
        self._tied = [weight]
        # This gives it a gradient bucket of its own. Otherwise the two stages deal its elements to
        # different data ranks, and the sum mixes reduced with unreduced gradients.
        vars(weight)["shared_embedding"] = True
        if not self.pre_process:
            place_as_copy(weight, name)

    def shared_embedding_or_output_weight(self) -> Tensor:
        return self._tied[0]


class Pipeline:
    """This rank's stages: one, or several when the pipeline is interleaved."""

    def __init__(self, world: World, stages: Sequence[Stage]) -> None:
        self.world, self.stages, self.config = world, stages, stages[0].config
        buffers = mcore.DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=world.data_size > 1,
        )
        self.wrapped = [
            # Only the first stage's reduction is on the critical path, so only it is cut into buckets.
            mcore.DistributedDataParallel(self.config, buffers, stage, disable_bucketing=not stage.pre_process)
            for stage in stages
        ]
        if world.data_size == 1:
            # With nobody to exchange with, the collectives would still copy all gradients and weights.
            for buckets in (buckets for stage in self.wrapped for buckets in stage.bucket_groups):
                buckets.start_grad_sync = buckets.start_param_sync = lambda *_, **__: None
        pauses = [stage.no_sync for stage in self.wrapped]
        self.config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        self.config.finalize_model_grads_func = mcore.finalize_model_grads

    def forward_backward(self, tokens: Tensor, labels: Tensor, seed: Sequence[int]) -> Tensor:
        """Leave the gradient of the global batch's mean loss in the buffers.

        `tokens` and `labels` are this data rank's `[micro-batches, seq, batch]`. Returns this rank's share
        of (sum of losses, counted tokens), on the device: the sum over all ranks counts each token once.
        """
        for stage in self.wrapped:
            stage.zero_grad_buffer()
        return self._run(tokens, labels, seed)

    @torch.no_grad()
    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """The same totals, without dropout or gradients."""
        return self._run(tokens, labels, None)

    def _run(self, tokens: Tensor, labels: Tensor, seed: Sequence[int] | None) -> Tensor:
        world = self.world
        count, seq_length, micro_batch_size = tokens.shape

        def forward_step(numbers: Any, stage: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            number = next(numbers)
            if seed is not None:
                seed_forward(self.config, world.device, *seed, number, world.data_rank, stage.module.index)

            def report(loss: Tensor) -> tuple[Tensor, Tensor, Tensor]:
                counted = (labels[number] != IGNORED).sum(dtype=torch.int)
                return loss, counted, torch.stack([loss.detach().double(), counted.double()])

            return stage(tokens[number], labels[number]), report

        for stage in self.stages:
            if stage.training != (seed is not None):
                stage.train(seed is not None)
        reports = mcore.get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(range(count)) for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=count,
            seq_length=seq_length,
            micro_batch_size=micro_batch_size,
            forward_only=seed is None,
        )
        if reports and world.tensor_rank == 0:
            return torch.stack(reports).sum(0)
        return torch.zeros(2, dtype=torch.float64, device=world.device)
