"""The interface of an update rule, which is an optimizer's entry in the registry. Nothing here imports torch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from shardwright.conf.schema import OptimConfig
from shardwright.registry import Configurable

if TYPE_CHECKING:
    from torch import Tensor

    from shardwright.kernels.table import Target
    from shardwright.parallel.placement import Declaration
    from shardwright.parallel.replicas import ParameterSlice


class OptimizerShard(NamedTuple):
    """This rank's elements of a trainable parameter. The tensors are flat and in fp32, and may be empty."""

    weight: "Tensor"
    gradient: "Tensor"  # This is the gradient of the mean loss. An update may overwrite it.
    state: dict[str, "Tensor"]
    lr_scale: float
    weight_decay: float
    declared: "Declaration"
    slice: "ParameterSlice"


class UpdateStep(NamedTuple):
    """The values that change from one update to the next."""

    lr: float
    divisor: float  # Dividing the gradients by this clips them.
    number: int  # Updates are counted from 1.


Update = Callable[[UpdateStep], None]


class Rule(Configurable):
    """An update rule, such as AdamW. A subclass defines `state` and `build`, and its fields are its options."""

    def state(self, declared: "Declaration") -> tuple[str, ...]:
        """Name the state tensors of a parameter. Each has the parameter's shape, and starts at zero."""
        raise NotImplementedError

    def build(self, shards: Sequence[OptimizerShard], optim: OptimConfig, at: "Target") -> Update:
        """Return a function that updates the shards' weights and state in place. All ranks call both together."""
        raise NotImplementedError

    def flops(self, declared: "Declaration") -> int:
        """Return the matmul FLOPs in the update of the whole parameter, for the planner."""
        return 0

    def working_bytes(self, declared: Sequence["Declaration"], element: int) -> int:
        """Return the peak temporary memory of an update on a rank with these parameters, of `element` bytes each."""
        return 0

    def width_exponent(self, declared: "Declaration") -> float:
        """Return the power of the width with which a matrix's learning rate falls under muP."""
        return 1.0

    def describe(self, adamw: str) -> str:
        """Name this rule for the `Kernels` line of a run's summary. `adamw` is the name of AdamW's kernel."""
        return type(self).__name__
