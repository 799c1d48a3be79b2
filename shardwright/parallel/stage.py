"""A pipeline stage, as megatron-core's schedules and the sharding see it."""

from torch import Tensor, nn

from shardwright.data.batch import Batch
from shardwright.parallel import mcore
from shardwright.parallel.placement import place_as_copy


class Stage(nn.Module):
    """What megatron-core asks of the part of a model that a rank runs.

    A subclass is called with a whole micro-batch and the options of its pass. In training, the last stage returns the
    sum of its context rank's losses. The other stages return hidden states.
    """

    model_type = mcore.ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, config: mcore.ModelParallelConfig, index: int, count: int) -> None:
        """This is stage `index` of `count`, where interleaving gives a rank several."""
        super().__init__()
        self.config = config
        self.index = index
        self.pre_process = index == 0
        self.post_process = index == count - 1
        self.received: Tensor | None = None
        self.on_every_stage: list[Tensor] = []
        self._tied: list[Tensor] = []  # It is in a list, or the module would register it under a second name.

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        """Take the previous stage's output. megatron-core's schedules call this before each forward pass."""
        (self.received,) = tensors

    def tie_across_stages(self, weight: Tensor, name: str) -> None:
        """Make the copies of `weight` on the first and the last stage one parameter `name`, with summed gradients."""
        self.share_embeddings_and_output_weights = True
        self._tied = [weight]
        _give_own_bucket(weight)
        if not self.pre_process:
            place_as_copy(weight, name)

    def share_with_all_stages(self, parameter: Tensor) -> None:
        """Make the copies of `parameter` on every stage one parameter, with summed gradients."""
        self.on_every_stage.append(parameter)
        _give_own_bucket(parameter)
        if not self.pre_process:
            place_as_copy(parameter)

    def shared_embedding_or_output_weight(self) -> Tensor:
        """Return the tied weight, whose gradient megatron-core sums over the first and the last stage."""
        return self._tied[0]

    def exchanged_length(self, batch: Batch[Tensor]) -> int:
        """Return the length of the states that stages send each other for a micro-batch, before ranks split them."""
        raise NotImplementedError

    def segments(self) -> dict[nn.Module, list[Tensor]]:
        """Cut a forward pass into segments, which are the units in which weights are all-gathered.

        A key is the module whose call begins a segment, and its value lists the weights that are read until the next
        one begins. The first key is the stage itself. Each of the others takes the residual stream as its first
        argument.
        """
        raise NotImplementedError


def _give_own_bucket(parameter: Tensor) -> None:
    """Keep a parameter that stages share out of the other parameters' gradient buckets.

    Otherwise two stages would assign its elements to different data-parallel ranks, and the sum over stages would mix
    reduced with unreduced gradients.
    """
    mcore.mark(parameter, shared_embedding=True)
