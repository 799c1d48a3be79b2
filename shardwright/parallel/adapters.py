"""Which linear layers of a sublayer get LoRA's adapters, and how large those are. Nothing here imports torch."""

from typing import Literal, NamedTuple

# A sublayer enters through column-parallel layers, and leaves through a row-parallel one. Routed experts are not split
# in that way, but have the same two roles.
Role = Literal["column", "row", "expert column", "expert row"]

# The tensors of the adapter of `LAYER.weight` have these suffixes in the place of `.weight`.
A_SUFFIX = ".lora.a.weight"
B_SUFFIX = ".lora.b.weight"


class Adapters(NamedTuple):
    """Each linear layer in one of the `roles` computes with W + `scale` · B A, where A has `rank` rows."""

    rank: int
    scale: float
    roles: tuple[Role, ...]


def is_adapter(tensor_name: str) -> bool:
    return tensor_name.endswith((A_SUFFIX, B_SUFFIX))
