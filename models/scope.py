"""What generation keeps of the tokens that a decoder has already seen."""

from dataclasses import dataclass, field

from torch import Tensor, cat, nn


@dataclass
class LayerCache:
    """The cache of one layer. Its mixer decides what `state` holds, which is empty before the first call."""

    state: tuple[Tensor, ...] = ()

    def extend(self, *new: Tensor) -> tuple[Tensor, ...]:
        """Append `new` to the stored tensors along their first dimension, as attention does, and return them all."""
        if self.state:
            new = tuple(cat(pair) for pair in zip(self.state, new, strict=True))
        self.state = new
        return new


@dataclass
class KeyValueCache:
    """The cache of a whole decoder. Pass the same one to each call, with only the tokens that are new."""

    length: int = 0
    layers: dict[nn.Module, LayerCache] = field(default_factory=dict)

    def of(self, module: nn.Module) -> LayerCache:
        return self.layers.setdefault(module, LayerCache())
