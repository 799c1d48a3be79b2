"""What the rehearsal of one rank finds. Nothing here imports torch."""

from typing import NamedTuple

from shardwright.verify.rehearsal.timeline import Price


class Rehearsed(NamedTuple):
    torch: str
    kernels: str
    peak: int  # bytes in tensors, from building the model to evaluating it
    price: Price
    graphs: int  # that the first step compiles
    recompiles: int  # in later steps
    faults: list[str]  # that do not crash a step, and stall it


class Failed(NamedTuple):
    cause: str
    is_refusal: bool  # the cause names its own fix
