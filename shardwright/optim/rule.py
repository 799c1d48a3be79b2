"""What an optimizer's entry in the registry is. Nothing here imports torch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from shardwright.conf.schema import OptimConfig
from shardwright.registry import Entry

if TYPE_CHECKING:
    from torch import Tensor

    from shardwright.kernels.table import Target
    from shardwright.parallel.placement import Declaration
    from shardwright.parallel.replicas import Slice


class Shard(NamedTuple):
    """This rank's elements of a parameter that is trained. The tensors are flat and in fp32, and may be empty."""

    weight: "Tensor"
    gradient: "Tensor"  # of the mean loss. An update may overwrite it
    state: dict[str, "Tensor"]
    lr_scale: float
    weight_decay: float
    declared: "Declaration"
    slice: "Slice"


class Step(NamedTuple):
    lr: float
    divisor: float  # of the gradients, which clips them
    number: int  # of this update, from 1


Update = Callable[[Step], None]


class Rule(Entry):
    def state(self, declared: "Declaration") -> tuple[str, ...]:
        """The names of what it keeps for a parameter. Each has that one's shape, and starts at zero."""
        raise NotImplementedError

    def build(self, shards: Sequence[Shard], optim: OptimConfig, at: "Target") -> Update:
        """A function that changes their weights and state in place. All ranks call both together."""
        raise NotImplementedError

    def flops(self, declared: "Declaration") -> int:
        """Of the matmuls in the update of the whole parameter, for the planner."""
        return 0

    def working_bytes(self, declared: Sequence["Declaration"], element: int) -> int:
        """The most that a rank with these parameters needs for an update. A weight has `element` bytes."""
        return 0

    def width_exponent(self, declared: "Declaration") -> float:
        """Under muP, a matrix's rate falls with this power of the width."""
        return 1.0

    def describe(self, adamw: str) -> str:
        """For the line `Kernels`, given the name of AdamW's kernel."""
        return type(self).__name__
