"""A pipeline stage, as megatron-core's schedules and the sharding see it."""

from torch import Tensor, nn

from shardwright.data.batch import Batch
from shardwright.parallel import mcore
from shardwright.parallel.placement import place_as_copy


class Stage(nn.Module):
    """What megatron-core asks of the part of a model that a rank runs.

    A subclass is called with a whole micro-batch, the factor that its loss will get, the step's share of tokens
    with a label, and its samples' dropout keys. The last stage returns the sum of its context rank's losses, and the
    others return hidden states.
    """

    model_type = mcore.ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, config: mcore.ModelParallelConfig, index: int, count: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        self.pre_process, self.post_process = index == 0, index == count - 1
        self.received: Tensor | None = None
        self._tied: list[Tensor] = []  # in a list, or the module would register it under a second name
        self.on_every_stage: list[Tensor] = []

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        (self.received,) = tensors

    def tie_across_stages(self, weight: Tensor, name: str) -> None:
        """Make `weight`, on the first and the last stage, one parameter `name` with summed gradients."""
        self.share_embeddings_and_output_weights = True
        self._tied = [weight]
        # This gives it a gradient bucket of its own. Otherwise the two stages deal its elements to
        # different data ranks, and the sum mixes reduced with unreduced gradients.
        mcore.mark(weight, shared_embedding=True)
        if not self.pre_process:
            place_as_copy(weight, name)

    def share_with_all_stages(self, parameter: Tensor) -> None:
        """Make `parameter`, which every stage has, one parameter with summed gradients."""
        self.on_every_stage.append(parameter)
        mcore.mark(parameter, shared_embedding=True)  # for the same reason
        if not self.pre_process:
            place_as_copy(parameter)

    def shared_embedding_or_output_weight(self) -> Tensor:
        return self._tied[0]

    def exchanged_length(self, batch: Batch[Tensor]) -> int:
        """Of the hidden states that stages send each other for a micro-batch, before ranks split the sequence."""
        raise NotImplementedError

    def segments(self) -> dict[nn.Module, list[Tensor]]:
        """A pass in order: the weights that it reads from the call of each module until that of the next.

        The first is the stage itself, and each of the others takes the residual stream as its first argument.
        """
        raise NotImplementedError
